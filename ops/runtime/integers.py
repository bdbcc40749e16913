"""Whole-number arithmetic for sizes."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    """To a multiple of `step`."""
    return ceil_div(size, step) * step
