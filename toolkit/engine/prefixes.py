"""The prefix cache: a full block is known by all the tokens up to its end, and shared by those who begin with them."""

from array import array
from hashlib import blake2b

from .blocks import BlockPool
from .request import FOREVER, Request


class PrefixCache:
    def __init__(self, pool: BlockPool, block_size: int, stretches_from: int | None) -> None:
        self._pool, self._block_size, self._stretches_from = pool, block_size, stretches_from
        self._published: dict[Request, int] = {}  # how many blocks, for each request whose blocks may be shared

    def claim(self, request: Request) -> None:
        """Give a request with no blocks those that are known. Its last token is always left to compute."""
        for index in range((len(request.tokens) - 1) // self._block_size * request.takes_prefix):
            if (block := self._pool.claim(self._key(request, index))) is None:
                break
            request.blocks.append(block)
        request.computed = len(request.blocks) * self._block_size
        self._published[request] = len(request.blocks)

    def publish(self, request: Request) -> None:
        """Offer the blocks that are now written in full."""
        for index in range(self._published.get(request, FOREVER), request.computed // self._block_size):
            self._pool.publish(request.blocks[index], self._key(request, index))
            self._published[request] = index + 1

    def leave(self, request: Request) -> None:
        self._published.pop(request, None)

    def clear(self) -> None:
        """What has been computed so far is of no use to others, nor is what running requests build on it."""
        self._published.clear()
        self._pool.forget_keys()

    def _key(self, request: Request, index: int) -> bytes:
        keys, size = request.block_keys, self._block_size
        # Under dynamic RoPE, a long prompt's keys depend on its length.
        is_stretched = self._stretches_from is not None and request.prompt_len > self._stretches_from
        start = (request.prompt_len * is_stretched).to_bytes(16)
        while len(keys) <= index:
            tokens = array("q", request.tokens[len(keys) * size : (len(keys) + 1) * size])
            keys.append(blake2b((keys[-1] if keys else start) + tokens.tobytes(), digest_size=16).digest())
        return keys[index]
