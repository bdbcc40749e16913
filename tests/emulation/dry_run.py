"""An imitated GPU that only counts its heavy launches, so that a model of a real shape takes no time.

The kernels that keep the batch's state do run, and every row draws `TOKEN`.
"""

from types import SimpleNamespace

import torch

from emulation import install as emulate
from emulation import streams, trusted_kernel
from graphswitch.core import step_sizes
from graphswitch.eager.cupy import sampling

TOKEN = 5
_RUN = ("pack_tokens", "update_state", "step_outcomes")


def install(monkeypatch):
    """Returns the device, the graphs, and the events so far."""
    real_sizes, launch_kernel, sample_tokens = step_sizes.ON_CUDA, streams.launch_kernel, sampling.sample_tokens
    cuda = emulate(monkeypatch, trusted_kernel)

    def draw(scores, *settings):
        tokens = sample_tokens(scores, *settings)
        picked, its_scores = tokens.numpy(), scores.numpy()[:, TOKEN]
        streams.enqueue(streams.current_stream().cuda_stream, lambda: (picked.fill(TOKEN), its_scores.fill(0)))
        return tokens

    def launch(handle, name, grid, run):
        launch_kernel(handle, name, grid, run if name in _RUN else lambda: None)

    monkeypatch.setattr(step_sizes, "ON_CUDA", real_sizes)
    monkeypatch.setattr(sampling, "sample_tokens", draw)
    monkeypatch.setattr(streams, "launch_kernel", launch)
    monkeypatch.setattr(torch, "mm", lambda *_, **__: launch(streams.current_stream().cuda_stream, "mm", None, None))
    return SimpleNamespace(**vars(cuda), events=streams.events)
