"""Replaces attributes of other code's classes and modules, and puts back the very objects that were there."""

from collections.abc import Callable, Collection
from typing import Any

Place = tuple[Any, str]
"""A class or a module, and the name of one of its attributes."""


class StandIns:
    """`make` gives the stand-in for an attribute. It is called while the original is still in place."""

    def __init__(self, make: Callable[[Any, str], object]) -> None:
        self._make = make
        self._installed: dict[Place, tuple[object, object | None]] = {}  # ours, and what it hides, if not inherited

    def install(self, places: Collection[Place]) -> None:
        for owner, name in places:
            if (owner, name) not in self._installed:
                ours = self._make(owner, name)
                self._installed[owner, name] = ours, vars(owner).get(name)
                setattr(owner, name, ours)

    def remove(self, keeping: Collection[Place] = ()) -> None:
        """One that other code has patched or reloaded since is forgotten, since it is no longer ours to restore."""
        for (owner, name), (ours, original) in list(self._installed.items()):
            if vars(owner).get(name) is not ours:
                self._installed.pop((owner, name), None)
            elif (owner, name) not in keeping:
                if original is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
                self._installed.pop((owner, name), None)  # last, so that an interruption loses nothing
