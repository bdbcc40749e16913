"""The settings that each peer is tried with. The first of a peer's is the likeliest to win."""

from functools import partial
from itertools import product
from pathlib import Path

import exports
from peers import DraftingOpenVino, IkLlamaCpp, LlamaCpp, LlamaServer, OpenVino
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


def drafting_settings_of(peer: str, model: str, threads: int) -> dict[str, Recipe]:
    """As `settings_of`, with the peer's own speculation: n-grams, or a 4-bit file of the model as its draft model."""
    settings = {LLAMA: _drafting_llama, IK_LLAMA: _drafting_ik_llama, OPENVINO: _drafting_openvino}[peer]
    found = settings(model, threads)
    if not found:
        print(f"{peer}'s speculation is left out; `make bench` installs it")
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
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    can_repack, kinds = quantize or has_bf16, ("BF16", "F16") if has_bf16 else ("F16", "BF16")
    recipes = {}
    for kind, path in _gguf_files(model, quantize, *kinds).items():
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


def _drafting_llama(model: str, threads: int) -> dict[str, Recipe]:
    if not exports.LLAMA_SERVER.exists():
        return {}
    draft = f"--spec-draft-model {exports.required_gguf(model, 'Q4_0')} --spec-type"
    flags = {
        "n-grams": "--spec-type ngram-mod",
        "3 drafts": f"{draft} draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0",
        "8 drafts while sure": f"{draft} draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0.4",
    }
    return _servers(exports.LLAMA_SERVER, model, threads, flags)


def _drafting_ik_llama(model: str, threads: int) -> dict[str, Recipe]:
    if not exports.IK_LLAMA_SERVER.exists():
        return {}
    draft = f"-rtr --model-draft {exports.required_gguf(model, 'Q4_0')}"
    flags = {
        "n-grams": "-rtr --spec-type ngram-mod",
        "3 drafts": f"{draft} --draft-max 3 --draft-p-min 0",
        "8 drafts while sure": f"{draft} --draft-max 8 --draft-p-min 0.4",
    }
    return _servers(exports.IK_LLAMA_SERVER, model, threads, flags)


def _servers(program: Path, model: str, threads: int, flags: dict[str, str]) -> dict[str, Recipe]:
    shared = f"-c 1024 -np 1 -t {threads} -td {threads}".split()
    server = partial(LlamaServer, program, "-m", exports.required_gguf(model, "BF16"), *shared)
    return {name: Recipe(partial(server, *words.split())) for name, words in flags.items()}


def _drafting_openvino(model: str, threads: int) -> dict[str, Recipe]:
    if (folder := exports.for_openvino(model)) is None:
        return {}
    draft = exports.for_openvino(model, "int4")
    settings = {"n-grams": (4, None), "3 drafts": (3, draft), "5 drafts": (5, draft)}
    return {
        name: Recipe(partial(DraftingOpenVino, folder, threads, *setting), str(exports.OPENVINO_PYTHON))
        for name, setting in settings.items()
    }


def _gguf_files(model: str, quantize: str | None, *unquantised: str) -> dict[str, str]:
    kinds = [GGUF_TYPES[quantize]] if quantize else unquantised
    return {kind: path for kind in kinds if (path := exports.for_llama_cpp(model, kind))}


def _attention(flash: bool) -> str:
    return "flash attention" if flash else "plain attention"
