import numpy as np
import numpy_model
import pytest
import tiny
from safetensors.numpy import load_file

import graphswitch as gs
from graphswitch.models.foreign import FOREIGN


def test_its_tokens_equal_the_torch_model_s_through_chunks_prefixes_preemption_and_drafts(model, mode):
    rows, params = [*tiny.ids(20, 3, 11), tiny.ids(20)[0]], gs.SamplingParams(12, repetition_penalty=0.6)
    options = {"block_size": 4, "num_blocks": 12, "max_prefill_tokens": 7, "speculate": "ngram"}
    engine = gs.Engine(numpy_model.ported(model), mode=mode, strict=True, **options)
    assert engine.generate(rows, params) == gs.Engine(model).generate(rows, params)
    assert engine.stats.preemptions and engine.stats.reused_tokens and engine.report.accepted
    assert "linear" not in engine.report.kernels


def test_a_folder_finds_it_by_its_architectures(model, tmp_path, monkeypatch):
    monkeypatch.setitem(FOREIGN, "LlamaForCausalLM", None)

    class Found(numpy_model.NumpyLlama, architectures=["LlamaForCausalLM"]):
        @classmethod
        def load(cls, folder, config):
            return cls(load_file(folder / "model.safetensors"), config)

    model.save_pretrained(tmp_path)
    engine = gs.Engine(tmp_path)
    assert engine.generate([5], gs.SamplingParams(5)) == gs.Engine(model).generate([5], gs.SamplingParams(5))
    assert "linear" not in engine.report.kernels


def test_a_latent_model_gets_one_cache_with_no_copy_and_the_dense_mask():
    class Echo(gs.models.ForeignModel):
        layers, vocab_size, latent_dim, from_dlpack = 1, 9, 5, staticmethod(np.from_dlpack)

        def forward(self, step, cache):
            ((latents,),) = cache
            latents.reshape(-1, 5)[step.slot_mapping] = step.token_ids[:, None]
            masks.append(step.mask().tolist())
            return np.eye(9, dtype=np.float32)[latents[step.block_tables[:, 0], 0, 0].astype(int)]

    masks = []
    engine = gs.Engine(Echo(), max_prefill_tokens=3)
    assert engine.generate([7, 1, 2, 3, 4, 5], gs.SamplingParams(2))[0].token_ids == [7, 7]
    assert masks[1] == [[column <= 3 + row for column in range(6)] for row in range(3)]
    Echo.vocab_size = 10
    with pytest.raises(ValueError, match=r"logits of shape \[1, 10\]"):
        gs.Engine(Echo()).generate([1])
