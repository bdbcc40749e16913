"""The prefix cache: a full block is known by all the tokens up to its end, and shared by those who begin with them."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

import torch

from graphswitch.core.request import Request
from graphswitch.core.step_sizes import is_async_device
from graphswitch.eager.cpu import has_only_our_kernels
from graphswitch.ops import linear
from graphswitch.ops.runtime.scope import Scope

from .kv_cache import KVCache

# A checksum of the weights takes about as long as ten tokens of a prompt, or no time at all for a tiny model.
_LONG_PROMPT, _TINY_MODEL = 384, 8 * 2**20
_REMEMBERED = 256  # beginnings of short prompts


@dataclass
class _Chain:
    """A request's keys. The first is no block's, and stands for the weights and the numerics."""

    numerics: object
    keys: list[bytes]
    marks: object  # the model's, when its values were read
    published: int = 0
    branch_points: set[int] = field(default_factory=set)  # numbers of blocks after which another request differs
    replaceable: bytes | None = None  # the key of its last checkpoint, if the next is to replace that


class PrefixCache:
    """A request can start only where the sliding windows and the recurrent states are known too.

    Those are kept at the ends of its prompt and of its answer, and wherever a later request is known to branch off.
    A request that scores its prompt needs the blocks' final hidden states too, and only such a request leaves those.
    """

    def __init__(self, cache: KVCache) -> None:
        self.cache, self._pool, self._block_size = cache, cache.pool, cache.block_size
        self._chains: dict[Request, _Chain] = {}
        self._beginnings: deque[int] = deque(maxlen=_REMEMBERED)
        self._last_structure = self._last_values = b""

    def enrol(self, requests: Sequence[Request], values: bytes | None) -> None:
        """Let requests for one model take and leave prefixes, if that may be worth a checksum of the weights."""
        model = requests[0].model
        if all(request.prompt_len + request.settings.max_new_tokens <= self._block_size for request in requests):
            return
        may_recur = [self._may_recur(request) for request in requests]  # a list, since each call notes its request
        is_cheap = values is not None or model.weight_bytes < _TINY_MODEL
        if not (any(may_recur) or is_cheap) or not has_only_our_kernels():
            return
        marks = model.marks()
        if values is None and (values := model.values()) is None:
            return
        if self._last_structure == model.structure and self._last_values != values:
            self.forget()
        self._last_structure, self._last_values = model.structure, values
        for request in requests:
            if request.options.salt is not None:
                self._start_chain(request, values, marks)

    def _start_chain(self, request: Request, values: bytes, marks: object) -> None:
        previous, numerics = next(reversed(self._chains), None), _numerics(request)
        options = request.options
        root = _key(repr((numerics, values, _rope_scaling(request), options.salt, options.adapter)).encode())
        self._chains[request] = _Chain(numerics, [root], marks)
        request.scheduling.chunk_ends.add((request.prompt_len - 1) // self._block_size * self._block_size)
        if previous is not None and (self.cache.windows or self.cache.states):
            self._mark_branch(previous, self._shared_blocks(previous, request))

    def forget(self) -> None:
        """The weights have been written to, so any block may hold a mixture of two models' keys and values."""
        self._chains = {}
        self.cache.forget_prefixes()

    def leave(self, request: Request) -> None:
        """From now on, the request neither reuses prefixes nor offers its own."""
        self._chains.pop(request, None)

    def check(self, request: Request) -> None:
        """Make the request leave if its model or scope has been replaced by one that gives other bits."""
        if (chain := self._chains.get(request)) is not None and chain.numerics != _numerics(request):
            self.leave(request)

    def claim(self, request: Request) -> None:
        """Give a request with no blocks those that are known."""
        self.check(request)
        if (chain := self._chains.get(request)) is not None:
            for key in self.keys_to_take(request):
                lacks_hidden = request.collected.prompt_hidden is not None and key not in self.cache.hidden
                if lacks_hidden or (block := self._pool.claim(key)) is None:
                    break
                request.kv.blocks.append(block)
            self._resume(request, chain.keys[1 : 1 + len(request.kv.blocks)])
            chain.published = len(request.kv.blocks)
            if (hidden := request.collected.prompt_hidden) is not None:
                with self.cache.locked():
                    for index in reversed(range(chain.published)):  # so the first block is the last to be evicted
                        hidden.write(index * self._block_size, *self.cache.hidden.get(chain.keys[index + 1]) or ())

    def coming(self, prefilling: Iterable[Request]) -> set[bytes]:
        """The key of the block that each of these requests will offer next."""
        return {
            self._key(chain, request, chain.published)
            for request in prefilling
            if (chain := self._chains.get(request)) and chain.published < request.prompt_len // self._block_size
        }

    def would_take(self, request: Request, keys: set[bytes]) -> bool:
        """Whether a block with one of those keys would save it work."""
        return bool(keys) and not keys.isdisjoint(self.keys_to_take(request))

    def keys_to_take(self, request: Request) -> list[bytes]:
        """Of the blocks that it could start with. Its last token is always left to compute."""
        lacks_hidden = request.collected.prompt_hidden is not None and not self.cache.hidden.limit
        if (chain := self._chains.get(request)) is None or not request.options.takes_prefix or lacks_hidden:
            return []
        return [self._key(chain, request, index) for index in range((len(request.tokens) - 1) // self._block_size)]

    def block_keys(self, request: Request) -> list[bytes]:
        """Those of its prompt's full blocks, or none if what is computed for it now must not be shared."""
        if (chain := self._chains.get(request)) is None or not self._is_current(chain, request):
            return []
        return [self._key(chain, request, index) for index in range(request.prompt_len // self._block_size)]

    def _resume(self, request: Request, keys: list[bytes]) -> None:
        """Cut the request's blocks, which have these keys, back to the last that it can go on from."""
        windows, states, kv = self.cache.windows, self.cache.states, request.kv

        def can_resume(count: int) -> bool:
            has_state = states is None or keys[count - 1] in states.checkpoints
            return has_state and (windows is None or windows.can_resume(kv.blocks, count, kv.keeps_windows))

        count = len(keys)
        while count and not can_resume(count):
            count -= 1
        if count < len(keys):
            self._mark_branch(request, len(keys))
        if count and states is not None:
            states.checkpoints.move_to_end(keys[count - 1])
            kv.states = {count * self._block_size: states.checkpoints[keys[count - 1]]}
        kv.blocks, unusable = kv.blocks[:count], kv.blocks[count:]
        self._pool.release(unusable)

    def publish(self, request: Request) -> None:
        """Offer the blocks that are now written in full."""
        size = self._block_size
        chain, full = self._chains.get(request), request.kv.computed // size
        if chain is not None and chain.published < full and self._is_current(chain, request):
            if (hidden := request.collected.prompt_hidden) is not None and request.model.spec.is_built_in:
                with self.cache.locked():
                    for index in range(chain.published, min(full, request.prompt_len // size)):
                        key = self._key(chain, request, index)
                        self.cache.hidden.put(key, hidden.states[index * size : (index + 1) * size])
            for index in range(chain.published, full):
                self._pool.publish(request.kv.blocks[index], self._key(chain, request, index))
                self._keep_state(chain, request, index + 1)
                if self.cache.windows is not None and index + 1 in chain.branch_points:
                    self.cache.windows.pin(chain.keys[1 : index + 2])
            chain.published = full

    def _is_current(self, chain: _Chain, request: Request) -> bool:
        """Whether the request's bits are still those that its keys stand for. If they are not, it leaves."""
        self.check(request)
        if request in self._chains and chain.marks != request.model.marks():
            self.forget()
        return request in self._chains

    def _keep_state(self, chain: _Chain, request: Request, blocks: int) -> None:
        """Keep the recurrent state after that many blocks as a checkpoint, in place of the request's last one.

        One at any of its `chunk_ends` stays. So does the one before that, which a prompt that ends otherwise may use.
        """
        states, at, key = self.cache.states, blocks * self._block_size, chain.keys[blocks]
        if states is not None and at in request.kv.states and key not in states.checkpoints:
            states.checkpoints[key] = request.kv.states[at]
            if chain.replaceable is not None and at not in request.scheduling.chunk_ends:
                states.checkpoints.pop(chain.replaceable, None)
            chain.replaceable = None if at in request.scheduling.chunk_ends else key

    def _shared_blocks(self, earlier: Request, later: Request) -> int:
        most = min(earlier.prompt_len, later.prompt_len - 1) // self._block_size
        for index in range(most):
            if self._key(self._chains[earlier], earlier, index) != self._key(self._chains[later], later, index):
                return index
        return most

    def _mark_branch(self, request: Request, blocks: int) -> None:
        self._chains[request].branch_points.add(blocks)
        request.scheduling.chunk_ends.add(blocks * self._block_size)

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
            start, end = (len(keys) - 1) * size, len(keys) * size
            images = b"" if request.media is None else request.media.key(start, end)
            keys.append(_key(keys[-1] + array("q", request.tokens[start:end]).tobytes() + images))
        return keys[index + 1]


def reuses_prefixes(scope: Scope, device: torch.device) -> bool:
    """By default, wherever the bits are then those of a cold call."""
    keeps_bits = scope.is_fast and (scope.invariant or not is_async_device(device))
    return keeps_bits if scope.prefix_cache is None else scope.prefix_cache


def _numerics(request: Request) -> object:
    """All that a block's bits depend on, but for the tokens and the weights' values."""
    scope, kernels = request.scope, linear.kernels[0].name if has_only_our_kernels() else None
    mode = "eager" if scope.traits.has_eager_bits else scope.mode
    return request.model.structure, mode, scope.invariant, kernels


def _rope_scaling(request: Request) -> int:
    """Under dynamic RoPE a long prompt's keys depend on its length, and under LongRoPE only on its being long."""
    spec = request.model.spec
    if spec.rope_scales_from is None or request.prompt_len <= spec.rope_scales_from:
        return 0
    return request.prompt_len if spec.has_dynamic_rope else 1


def _key(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
