"""Runs every step that requests up to some size will need, on rows that are all padding."""

from contextlib import closing

import torch

from graphswitch.graphs.runner import padded_rows
from graphswitch.models.parts import Decoder
from graphswitch.ops.scope import current_mode

from .batch import build_batch, history_length
from .driver import Driver
from .request import Request, Settings
from .resources import Resources
from .stepper import Stepper


def rehearse(decoder: Decoder, resources: Resources, most_rows: int, longest: int) -> None:
    cache = resources.kv_cache
    # Growth moves the cache and so drops every capture, which is why it comes first.
    cache.pool.release(cache.pool.allocate(most_rows * -(-longest // cache.block_size)))
    lengths = {history_length(1 << bits): 1 << bits for bits in range(longest.bit_length())}.values()
    with torch.inference_mode(False), torch.no_grad(), closing(Stepper(Driver(decoder, *resources))) as stepper:
        # A prefill first: on a GPU it has kernels of its own to build.
        stepper.load(build_batch([Request([0], Settings())], [0], cache.block_size, decoder.device))
        stepper.step(2, is_decode=False, process=None)
        for rows in sorted({padded_rows(count) for count in range(1, most_rows + 1)}, reverse=True):
            for length in lengths:
                requests = [Request([0] * length, Settings())] * rows
                stepper.load(build_batch(requests, [0] * rows, cache.block_size, decoder.device))
                stepper.step(rows, is_decode=True, process=None)
                if current_mode() == "eager":  # which captures nothing
                    return
                stepper.step(rows, is_decode=True, process=lambda logits: logits)
