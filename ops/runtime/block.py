"""A `with` block that closes wherever Ctrl-C comes, even just as `__enter__` ends or `__exit__` begins."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")


def _exit(block: "Block[Any]", *error: object) -> None:
    try:
        block._close()
    except BaseException:  # Ctrl-C may have cut the first call short
        block._close()
        raise
    finally:
        block._is_open, block._finaliser = False, None


class _Exit:
    """A `with` statement drops `__exit__` however it ends, so a weak reference closes the block as a last resort."""

    def __get__(self, block: "Block[Any] | None", owner: type | None = None) -> Callable[..., None]:
        if block is None:
            return _exit
        leave = partial(_exit, block)
        if not block._is_open:
            block._finaliser = weakref.ref(leave, lambda _: _exit(block) if block._is_open else None)
        return leave


class Block(Generic[T]):
    """A subclass gives `_open`, and a `_close` that may be called twice, or when only a part has been opened."""

    _name = "block"
    _is_open = False
    _finaliser: object = None

    def __enter__(self) -> T:
        if self._is_open:
            raise RuntimeError(f"this {self._name} is already open; make a new one for each with block")
        try:
            self._is_open = True
            return self._open()
        except BaseException:
            _exit(self)
            raise

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _Exit()

    def _open(self) -> T:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError
