"""The one limit on the memory that is kept between calls: prefixes, spare cache blocks, captures and draft copies."""

import os
import reprlib
from numbers import Integral
from typing import Protocol
from weakref import WeakKeyDictionary

MIN_DEFAULT = 512 * 2**20


class Keeper(Protocol):
    """Holds memory that it could do without."""

    weight_bytes: int

    def idle_bytes(self) -> int: ...

    def shrink(self, allowance: int) -> None:
        """Keep no more than this from now on."""

    def free(self) -> None:
        """Keep nothing for now."""


class Copy(Protocol):
    """A copy of a model's weights, which is kept whole or not at all."""

    @property
    def nbytes(self) -> int: ...

    def free(self) -> None: ...


_copies: WeakKeyDictionary[Copy, None] = WeakKeyDictionary()
_keepers: WeakKeyDictionary[Keeper, None] = WeakKeyDictionary()
_limit: int | None = None
os.register_at_fork(after_in_child=_keepers.clear)  # a thread that the child lacks may hold their locks


def register(keeper: Keeper) -> None:
    _keepers[keeper] = None


def register_copy(copy: Copy) -> None:
    _copies[copy] = None


def copies() -> list[Copy]:
    return [copy for ref in _copies.keyrefs() if (copy := ref()) is not None]


def has_room_for_copy(nbytes: int) -> bool:
    return _limit is None or sum(copy.nbytes for copy in copies()) + nbytes <= _limit


def keepers() -> list[Keeper]:
    return [keeper for ref in _keepers.keyrefs() if (keeper := ref()) is not None]


def limit() -> int:
    """What the keepers may hold. The default limit comes on top of the copies, and one that is set includes them."""
    if _limit is not None:
        return max(_limit - sum(copy.nbytes for copy in copies()), 0)
    return max(MIN_DEFAULT, sum(keeper.weight_bytes for keeper in keepers()) // 4)


def trim() -> None:
    """Share the limit out evenly. What a keeper does not need goes to the keepers that hold more."""
    for copy in copies():
        if not has_room_for_copy(0):
            copy.free()
    left = limit()
    by_size = sorted(((keeper.idle_bytes(), keeper) for keeper in keepers()), key=lambda pair: pair[0])
    for index, (size, keeper) in enumerate(by_size):
        share = left // (len(by_size) - index)
        keeper.shrink(share)
        left -= min(size, share)


def idle_memory() -> int:
    """The bytes that are kept for later calls, by all models, engines and captured functions together."""
    return sum(keeper.idle_bytes() for keeper in keepers()) + sum(copy.nbytes for copy in copies())


def set_idle_limit(limit: int | None) -> None:
    """Keep at most this many bytes between calls.

    None is the larger of 512 MiB and a quarter of the weights, and the 4-bit copies that draft on top of that.
    """
    global _limit
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Integral)):
        raise TypeError(f"the limit must be a whole number of bytes or None, but is {reprlib.repr(limit)}")
    if limit is not None and limit < 0:
        raise ValueError(f"the limit must be 0 or more bytes, but is {limit:,}")
    _limit = None if limit is None else int(limit)
    trim()
