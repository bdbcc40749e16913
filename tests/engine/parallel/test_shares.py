"""What each rank reads and holds. No other process is needed for that."""

import json
from pathlib import Path

import cores
import pytest
import tiny
import torch
from engine.parallel.launching import saved, telechat
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_map_only

import graphswitch as gs
from graphswitch.checkpoints.loading import load_model
from graphswitch.checkpoints.reader import Checkpoint
from graphswitch.checkpoints.shard import load_shard
from graphswitch.core.request import Request, Settings
from graphswitch.models import Unsupported, read_model
from graphswitch.models.sharding import Place, sharded
from graphswitch.ops import collectives
from graphswitch.ops.runtime.trees import tensors_in


def held(decoder):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors_in(decoder)}.values())


def assert_is_a_cut_of_the_loaded_model(name, place, dtype=None):
    share, cut = load_shard(name, place, "cpu", dtype)[1], sharded(read_model(load_model(name, dtype)), place)
    assert tree_map_only(torch.Tensor, lambda t: t.dtype, share) == tree_map_only(torch.Tensor, lambda t: t.dtype, cut)
    assert all(map(torch.equal, tensors_in(share), tensors_in(cut)))
    return share


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_each_of_two_ranks_reads_and_holds_at_most_60_percent(name, monkeypatch):
    sizes, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *args: sizes.append((part := read(*args)).nbytes) or part)
    whole = sum(weight.nbytes for weight in load_model(name).parameters())
    for rank in range(2):
        sizes.clear()
        share = assert_is_a_cut_of_the_loaded_model(name, Place(rank, 2, 1))
        assert 0.4 * whole < sum(sizes) <= held(share) <= 0.6 * whole


@pytest.mark.parametrize("name", ["Gemma3", "DeepseekV3", "GraniteMoe", "TeleChat2"])
def test_a_share_is_converted_as_transformers_converts_the_whole(name, tmp_path):
    folder = saved(telechat(experts=True) if name == "TeleChat2" else tiny.model(name), tmp_path)
    assert assert_is_a_cut_of_the_loaded_model(folder, Place(1, 2, 1), torch.bfloat16).dtype == torch.bfloat16


def rewritten(model, folder, change):
    file = Path(saved(model, folder), "model.safetensors")
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    change(weights)
    save_file(weights, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize("scale", [1, 2])
def test_a_tied_table_that_is_stored_twice_is_held_once_unless_the_two_differ(scale, tmp_path):
    def add_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * scale

    folder = rewritten(tiny.llama(tie_word_embeddings=True), tmp_path, add_head)
    share = assert_is_a_cut_of_the_loaded_model(folder, Place(0, 2, 1))
    assert (share.embedding.table is share.head.linear.weights[0].matrix) == (scale == 1)


EXPERT = "model.layers.0.block_sparse_moe.experts.2.w3.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks 1 weights, such as model.norm.weight"),
        (lambda weights: weights.pop(EXPERT), r"gate_up_proj does not make the shape .* \[5, 192, 64\]"),
        (lambda weights: weights.update({"lm_head.weight": torch.zeros(96, 64)}), "lm_head.weight does not make"),
        (lambda weights: weights.update({EXPERT: weights[EXPERT].to(torch.int8)}), "is stored as int8"),
    ],
)
def test_a_damaged_checkpoint_is_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_shard(rewritten(tiny.model("Mixtral"), tmp_path, change), Place(0, 2, 1), "cpu", None)


def test_what_cannot_be_split_is_refused(tmp_path):
    folder = Path(saved(tiny.llama(), tmp_path))
    with pytest.raises(Unsupported, match="4 attention heads to split over 5 ranks; use a smaller tensor_parallel"):
        load_shard(folder, Place(0, 5, 1), "cpu", None)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(ValueError, match="stored quantised"):
        load_shard(folder, Place(0, 2, 1), "cpu", None)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only safetensors"):
        load_shard(folder, Place(0, 2, 1), "cpu", None)


def test_a_cuda_graph_holds_the_collectives(cuda, monkeypatch):
    """In a group of one, which needs no NCCL."""
    for op in (collectives.sum_over_ranks, collectives.take_from_owners, collectives.join_over_ranks):
        assert [kernel.name for kernel in op.kernels if kernel.native] == ["cpu/gloo", "cuda/nccl"]
    whole = tree_map_only(torch.Tensor, lambda weight: weight.detach().to(cuda.device), read_model(tiny.llama()))
    outputs = []
    for decoder, mode in ((whole, "eager"), (sharded(whole, Place(0, 1, collectives.ALONE)), "replay")):
        request = Request([5, 6, 7], Settings(max_new_tokens=5))
        with gs.mode(mode, strict=True) as scope:
            cores.run(decoder, [request])
        outputs.append(request.output)
    assert outputs[0] == outputs[1]
    assert sum(scope.report.kernels["sum_over_ranks"].values()) == 20
    assert [graph.replays for graph in cuda.graphs] == [0, 3]
