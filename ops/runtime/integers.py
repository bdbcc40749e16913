"""Whole-number arithmetic for sizes."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    """To a multiple of `step`."""
    return ceil_div(size, step) * step


def next_power_of_2(size: int) -> int:
    """For 0 it is 2. Triton's own takes microseconds on the host, as its `cdiv` does."""
    return 1 << (size - 1).bit_length()
