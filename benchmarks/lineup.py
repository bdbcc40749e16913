"""The settings that each peer is tried with. The first of a peer's is the likeliest to win."""

from functools import partial
from itertools import product
from pathlib import Path

import exports
from peers import IkLlamaCpp, LlamaCpp, OpenVino
from worker import Recipe

PEERS = LLAMA, IK_LLAMA, OPENVINO = "llama.cpp", "ik_llama.cpp", "OpenVINO"
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
_IK_SHIM = exports.BUILD / "ik_llama/shim.so"


def settings_of(peer: str, model: str, threads: int, quantize: str | None) -> dict[str, Recipe]:
    """Each name is the peer's, a comma and the setting. There are none if the peer is not installed."""
    if peer == OPENVINO and quantize:
        return {}  # its quantised formats differ from ours, which are GGUF's
    settings = {LLAMA: _llama, IK_LLAMA: _ik_llama, OPENVINO: _openvino}[peer]
    found = settings(model, threads, quantize)
    if not found:
        print(f"{peer} is left out; `make bench` installs it")
    return {f"{peer}, {setting}": recipe for setting, recipe in found.items()}


def peer_of(name: str) -> str:
    return name.partition(",")[0]


def _llama(model: str, threads: int, quantize: str | None) -> dict[str, Recipe]:
    return {
        f"{kind}, {_attention(flash)}": Recipe(partial(LlamaCpp, path, threads, flash))
        for kind, path in _gguf_files(model, quantize, "BF16").items()
        for flash in (True, False)
    }


def _ik_llama(model: str, threads: int, quantize: str | None) -> dict[str, Recipe]:
    if not _IK_SHIM.exists():
        return {}
    # ik_llama.cpp repacks 16-bit weights only where there are bf16 instructions.
    can_repack = quantize or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    recipes = {}
    for kind, path in _gguf_files(model, quantize, "F16", "BF16").items():
        for flash, repack in product((True, False), (True, False) if can_repack else (False,)):
            name = f"{kind}, {_attention(flash)}" + (", repacked" if repack else "")
            # Its flash attention skips cache blocks by a rule that holds for one sequence, and aborts on several.
            recipes[name] = Recipe(partial(IkLlamaCpp, _IK_SHIM, path, threads, flash, repack), batches=not flash)
    return recipes


def _openvino(model: str, threads: int, quantize: str | None) -> dict[str, Recipe]:
    if (folder := exports.for_openvino(model)) is None:
        return {}
    return {
        f"{attention} attention": Recipe(partial(OpenVino, folder, threads, paged), str(exports.OPENVINO_PYTHON))
        for attention, paged in (("paged", True), ("plain", False))
    }


def _gguf_files(model: str, quantize: str | None, *unquantised: str) -> dict[str, str]:
    kinds = [GGUF_TYPES[quantize]] if quantize else unquantised
    return {kind: path for kind in kinds if (path := exports.for_llama_cpp(model, kind))}


def _attention(flash: bool) -> str:
    return "flash attention" if flash else "plain attention"
