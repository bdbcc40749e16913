"""Real ranks on loopback. They are forked from one process that has done the imports, which take most of a start."""

import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import tiny
import torch

import graphswitch as gs

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["graphswitch.engine.engine", "pytest", "transformers.models.llama.modeling_llama"])
PATIENCE = 600
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(world, function, *args, lost=()):
    """What each rank's `function(*args)` returns. As between machines, nothing ends the others when one is `lost`."""
    port, where = free_port(), (function.__code__.co_filename, function.__name__)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world)]
        ranks = [_context.Process(target=_main, args=(r, world, port, files[r], *where, args)) for r in range(world)]
        try:
            for process in ranks:
                process.start()
            for rank, process in enumerate(ranks):
                process.join(0 if rank in lost else PATIENCE)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (None, "it died") for file in files]
    assert not (errors := [f"rank {r}: {e}" for r, (_, e) in enumerate(outcomes) if e and r not in lost]), errors[0]
    return [value for value, _ in outcomes]


def _main(rank, world, port, file, path, name, args):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world)}
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    torch.set_num_threads(1)
    try:
        outcome = runpy.run_path(path)[name](*args), None
    except BaseException:
        outcome = None, traceback.format_exc()
    file.write_bytes(pickle.dumps(outcome))
    os._exit(0)


def engine(folder, **options):
    return gs.Engine(folder, **{"device": "cpu", "strict": True} | options)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def telechat(experts=False):
    from graphswitch.checkpoints.telechat2 import TeleChat2Config, TeleChat2ForCausalLM

    sizes = {"vocab_size": tiny.VOCAB, "hidden_size": 48, "n_layer": 2, "n_head": 6, "num_key_value_heads": 3}
    sizes |= {"ffn_hidden_size": 40, "layer_norm_epsilon": 0.01, "training_seqlen": 12, "base_seqlen": 8}
    mixture = {"expert_num": 4, "num_experts_chosen": 2, "shared_expert_num": 1, "balance_via_topk_bias": True}
    config = TeleChat2Config(**sizes, embed_layernorm=True, **({"moe_config": mixture} if experts else {}))
    return tiny.randomised(TeleChat2ForCausalLM(config), torch.float32, 0)
