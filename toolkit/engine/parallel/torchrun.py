"""What torchrun has told this process. It imports no torch, so the command line can ask before it does."""

import os


def torchrun_rank() -> tuple[int, int]:
    """This process's rank, and the number of ranks. (0, 1) outside torchrun."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def is_first_rank() -> bool:
    return torchrun_rank()[0] == 0
