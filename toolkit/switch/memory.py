"""`gs.free_memory`."""

from graphswitch.graphs import idle
from graphswitch.models.quantised.copies import forget_copies
from graphswitch.models.readings import forget_readings

from .scopes import open_scopes


def free_memory() -> None:
    """Give back all that is kept between calls: prefixes, spare cache blocks, captures and quantised copies.

    Calls in flight go on, caches that callers hold stay valid, and an engine keeps the `num_blocks` that it was given.
    """
    for scope in open_scopes():
        scope.kept = {}
    forget_copies()
    forget_readings()
    for copy in idle.copies():
        copy.free()
    for keeper in idle.keepers():
        keeper.free()
