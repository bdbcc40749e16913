"""The prefix cache: a full block is known by all the tokens up to its end, and shared by those who begin with them."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from graphswitch.eager.cpu import has_only_our_kernels
from graphswitch.ops import linear

from .block_pool import BlockPool
from .request import Request

# A checksum of the weights takes about as long as ten tokens of a prompt, or no time at all for a tiny model.
_LONG_PROMPT, _TINY_MODEL = 384, 8 * 2**20
_REMEMBERED = 256  # beginnings of short prompts


@dataclass
class _Chain:
    """A request's keys. The first is no block's, and stands for the weights and the arithmetic."""

    arithmetic: object
    keys: list[bytes]
    published: int = 0


class PrefixCache:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool, self._block_size = pool, block_size
        self._chains: dict[Request, _Chain] = {}
        self._beginnings: deque[int] = deque(maxlen=_REMEMBERED)
        self._last_read = b"", b""  # a structure, and its values

    def enrol(self, requests: Sequence[Request], at_any_cost: bool) -> None:
        """Let requests for one model take and leave prefixes, if that may be worth a checksum of the weights."""
        model = requests[0].model
        is_worth_it = any([self._may_recur(request) for request in requests])  # noqa: C419 - it notes each
        if not (is_worth_it or at_any_cost or model.weight_bytes < _TINY_MODEL) or not has_only_our_kernels():
            return
        values, (last_structure, last_values) = model.values(), self._last_read
        if last_structure == model.structure and last_values != values:  # so running requests have a mixture
            self._chains = {}
            self._pool.forget_keys()
        self._last_read = model.structure, values
        for request in requests:
            arithmetic, stretches_from = _arithmetic(request), model.decoder.stretches_from
            # Under dynamic RoPE, a long prompt's keys depend on its length.
            stretch = request.prompt_len if stretches_from is not None and request.prompt_len > stretches_from else 0
            self._chains[request] = _Chain(arithmetic, [_key(repr((arithmetic, values, stretch)).encode())])

    def leave(self, request: Request) -> None:
        """It takes and leaves no more."""
        self._chains.pop(request, None)

    def check(self, request: Request) -> None:
        """To be called when its model or its scope has been replaced."""
        if (chain := self._chains.get(request)) is not None and chain.arithmetic != _arithmetic(request):
            self.leave(request)

    def claim(self, request: Request) -> None:
        """Give a request with no blocks those that are known. Its last token is always left to compute."""
        self.check(request)
        if (chain := self._chains.get(request)) is not None:
            for index in range((len(request.tokens) - 1) // self._block_size * request.takes_prefix):
                if (block := self._pool.claim(self._key(chain, request, index))) is None:
                    break
                request.blocks.append(block)
            chain.published = len(request.blocks)

    def publish(self, request: Request) -> None:
        """Offer the blocks that are now written in full."""
        chain, full = self._chains.get(request), request.computed // self._block_size
        if chain is not None and chain.published < full:
            if chain.arithmetic != _arithmetic(request):
                return self.leave(request)
            for index in range(chain.published, full):
                self._pool.publish(request.blocks[index], self._key(chain, request, index))
            chain.published = full

    def _may_recur(self, request: Request) -> bool:
        """Whether its prompt is long, or begins as a recent one did."""
        if request.prompt_len < self._block_size:
            return False
        if (beginning := hash(tuple(request.tokens[: self._block_size]))) in self._beginnings:
            return True
        self._beginnings.append(beginning)
        return request.prompt_len >= _LONG_PROMPT

    def _key(self, chain: _Chain, request: Request, index: int) -> bytes:
        keys, size = chain.keys, self._block_size
        while len(keys) <= index + 1:
            keys.append(
                _key(keys[-1] + array("q", request.tokens[(len(keys) - 1) * size : len(keys) * size]).tobytes())
            )
        return keys[index + 1]


def _arithmetic(request: Request) -> object:
    """All that a block's bits depend on, but for the tokens and the weights' values."""
    scope, kernels = request.scope, has_only_our_kernels() and linear.kernels[0].name
    mode = "eager" if scope.mode == "replay" else scope.mode
    return request.model.structure, mode, scope.invariant, kernels


def _key(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
