"""Weights that are (code - zero point) * scale, with one of each for a group of inputs."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops.quantised import GROUP, MIDDLES
from graphswitch.ops.runtime.integers import ceil_div

from .coded import CodedMatrix, Codes


def unpacked(words: Tensor, bits: int) -> Tensor:
    """From int32 [rows, words], each with its first code in the lowest bits, to uint8 [rows, codes]."""
    stored = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return stored
    pairs = stored.to(torch.int16)  # each byte's two codes are spread over two bytes
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


class GroupedMatrix(CodedMatrix):
    """A subclass reads one format.

    Attributes:
        group: the inputs that share a scale.
        group_of: the group of each input, if they are not simply in runs.
    """

    bits: int
    group: int
    group_of: Any = None

    def words(self, start: int, stop: int) -> Tensor | None:
        """The rows as packed int32 words for `unpacked`, or None if the format does not store them so."""
        return None

    def codes(self, start: int, stop: int) -> Tensor:
        """uint8 [rows, inputs], for a format that has no `words`."""
        raise NotImplementedError

    def scales(self) -> Tensor:
        """[outputs, groups]"""
        raise NotImplementedError

    def zero_points(self) -> Tensor | None:
        """uint8 [outputs, groups], or None if each is the middle code."""
        raise NotImplementedError

    def expect(self, part: str, stored: Any, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
        if stored is None:
            raise ValueError(f"{self.name} lacks its {part}")
        if tuple(stored.shape) != shape or stored.dtype not in dtypes:
            found = f"{str(stored.dtype).removeprefix('torch.')}{list(stored.shape)}"
            raise ValueError(f"the {part} of {self.name} is {found}, where its sizes and the config need {list(shape)}")

    @property
    def groups(self) -> int:
        if self.group % GROUP and self.group < self.shape[1]:
            raise ValueError(f"groups of {self.group} are not supported; their size must divide by {GROUP}")
        return ceil_div(self.shape[1], self.group)

    def rows(self, start: int, stop: int) -> Codes:
        form, words = self._form, self.words(start, stop)
        if stop == self.shape[0]:
            del self._form  # after the last rows, the scales are in their new place and this copy can go
        in_pairs = words is not None and self.bits == 4 and form.order is None
        if words is None:
            codes = self.codes(start, stop)
        elif in_pairs:
            codes = unpacked(words, bits=8)  # the bytes as they are, each with two codes
        else:
            codes = unpacked(words, self.bits)[:, : self.shape[1]]
        return form._replace(
            codes=codes if form.order is None else codes[:, form.order],
            in_pairs=in_pairs,
            scales=form.scales[start:stop],
            steps=None if form.steps is None else form.steps[start:stop],
        )

    @cached_property
    def _form(self) -> Codes:
        """The whole matrix's scales and order, in the smallest form of `Quantised` that holds them exactly."""
        scales, zeros, order = self.scales(), self.zero_points(), self._order()
        middle = 2 ** (self.bits - 1)
        groups = ceil_div(self.shape[1], GROUP)
        span = ceil_div(min(self.group, self.shape[1]), GROUP)  # our groups in one of the checkpoint's
        no_codes = torch.empty(0)
        is_symmetric = zeros is None or bool((zeros == middle).all())
        if order is None and is_symmetric and _is_exact_in_half(scales):
            by_group = scales.repeat_interleave(span, 1)[:, :groups] if span > 1 else scales
            return Codes(no_codes, self.bits, by_group.half())
        zeros = torch.full_like(scales, middle, dtype=torch.int16) if zeros is None else zeros.short()
        offsets = zeros - MIDDLES[self.bits]
        if span > 2 and scales.itemsize == 2:  # a 16-bit scale times a zero point is exact in float32
            factors = torch.stack([scales.float(), scales.float() * offsets], -1)
            return Codes(no_codes, self.bits, factors, span=span, order=order)
        steps = torch.stack([torch.ones_like(offsets), offsets], -1).to(torch.int8)
        steps = steps.repeat_interleave(span, 1)[:, :groups]
        return Codes(no_codes, self.bits, torch.stack([scales, scales], -1), steps=steps, span=span, order=order)

    def _order(self) -> Tensor | None:
        """GPTQ's activation order: the inputs sorted by group, or None if they already are."""
        if self.group_of is None:
            return None
        sorted_groups, order = self.group_of[:].long().sort(stable=True)
        if not torch.equal(sorted_groups, torch.arange(len(order), device=order.device) // self.group):
            raise ValueError(f"the g_idx of {self.name} does not make groups of {self.group}")
        return order if (order.diff() < 0).any() else None


def _is_exact_in_half(scales: Tensor) -> bool:
    wide = scales.float()
    return not (wide.half().float() - wide).count_nonzero()
