"""A GGUF file's tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from graphswitch.checkpoints.reader import Checkpoint, Tile

from .configs import config_of
from .file import TensorInfo, opened, read_header

_PAIRS_ADJACENT = "llama", "smollm3", "granite", "granitemoe"  # whose RoPE turns neighbouring rows against each other
_NORMS_PLUS_ONE = "gemma2", "gemma3", "qwen35", "qwen35moe"
_OWN_NAMES = {  # those that the package's map lacks, by the end of transformers' name
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
}
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_IN_THE_CONFIG = re.compile(r"rope_f\w+\.weight")


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__({})
        metadata, tensors = read_header(path)
        self._tensors = dict(tensors)
        self._architecture, self.config = metadata.get("general.architecture"), config_of(metadata, self._tensors)
        self._blocks = metadata[f"{self._architecture}.block_count"]
        self._tiles: dict[str, list[Tile]] = {}
        for name in list(self._tensors):
            if (pair := _JOINED.get(name.rpartition(".")[0].rpartition(".")[2])) is not None:
                self._split(self._tensors.pop(name), pair)

    @property
    def dtype(self) -> torch.dtype:
        """That of its 16-bit matrices; or else the smallest that holds its norms, biases and routers exactly."""
        floats = [opened(info) for info in self._tensors.values() if info.kind.endswith(("F32", "F16"))]
        if narrow := [each for each in floats if each.dtype != torch.float32]:
            widest: torch.dtype = max(narrow, key=lambda each: torch.Size(each.shape).numel()).dtype
            return widest
        if len(floats) == len(self._tensors):
            return torch.float32
        kept = [name for name in self._tensors if not name.endswith("ssm_a") and not _IN_THE_CONFIG.fullmatch(name)]
        stored = (opened(self._tensors[name], self._change(name)) for name in kept if self._tensors[name].kind == "F32")
        fitting = [torch.bfloat16, torch.float16]
        for values in (each[(slice(None),)] for each in stored):
            fitting = [dtype for dtype in fitting if (values.to(dtype) == values).all()]
        return next(iter(fitting), torch.float32)

    def adjust(self, model: Any) -> None:
        """Llama 3's RoPE comes as a divisor for each pair, and a delta net's rates as exponentials."""
        if self._architecture != "gemma4" and (divisors := self._tensors.get("rope_freqs.weight")) is not None:
            model.model.rotary_emb.inv_freq /= opened(divisors)[(slice(None),)]
        for name, weight in model.named_parameters():
            weight.data = weight.float() if name.endswith("A_log") else weight.data

    def tiles_for(self, model: Any) -> dict[str, list[Tile]]:
        if not self._tiles:
            kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
            names, used = gguf.get_tensor_name_map(kind, self.config["num_hidden_layers"]), set[str]()
            for name, weight in model.state_dict().items():
                if sources := self._sources(name, names):
                    self._tiles[name], used = self._tiles_of(sources, weight.shape), used | {*sources}
            if extra := [name for name in self._tensors.keys() - used if not self._is_spare(name)]:
                raise ValueError(f"its tensor {min(extra)} is not understood")
        return self._tiles

    def _split(self, info: TensorInfo, pair: tuple[str, str]) -> None:
        layer, heads = info.name.rsplit(".", 2)[0], self.config["linear_num_value_heads"]
        last = heads * (self.config["linear_value_head_dim"] if pair[1] == "attn_gate" else 1)
        if (first := info.shape[0] - last) < 1:
            raise ValueError(f"{info.name} has too few rows")
        for part, start, rows in zip(pair, (0, first), (first, last), strict=True):
            name, offset = f"{layer}.{part}.weight", info.offset + start * info.row_bytes
            self._tensors[name] = replace(info, name=name, shape=(rows, *info.shape[1:]), offset=offset)

    def _sources(self, name: str, names: Any) -> list[str]:
        own = next((own for end, own in _OWN_NAMES.items() if name.endswith(f".{end}")), None)
        key = names.get_name(name, (".weight", ".bias")) if own is None else f"blk.{name.split('.')[2]}.{own}"
        apart = [str(key).replace("gate_up", part) for part in ("gate", "up")]
        return [key] if key in self._tensors else apart if {*apart} <= self._tensors.keys() else []

    def _tiles_of(self, sources: list[str], shape: torch.Size) -> list[Tile]:
        """Each expert of a stack is a tile of its own. Other tensors may lack dims of one."""
        tiles = []
        for part, key in enumerate(sources):
            info = self._tensors[key]
            if len(info.shape) < 3:
                fits = [size for size in shape if size != 1] == [size for size in info.shape if size != 1]
                info = replace(info, shape=tuple(shape)) if fits and info.kind.endswith(("F32", "F16")) else info
                self.stored[key] = opened(self._reordered(info), self._change(key))
                tiles.append(Tile(key, (0,) * len(info.shape), info.shape))
                continue
            for expert in range(info.shape[0]):
                one = replace(info, shape=info.shape[1:], offset=info.offset + expert * info.row_bytes)
                self.stored[f"{key}[{expert}]"] = opened(one)
                tiles.append(Tile(f"{key}[{expert}]", (expert, part * one.shape[0], 0), (1, *one.shape)))
        return tiles

    def _is_spare(self, name: str) -> bool:
        """It goes into the config, predicts further tokens, or makes keys or values that its layer shares."""
        layers, block = self.config["num_hidden_layers"], re.match(r"blk\.(\d+)\.(attn_[kv])?", name)
        first_spare = layers - (self.config.get("num_kv_shared_layers", 0) if block and block[2] else 0)
        return bool(_IN_THE_CONFIG.fullmatch(name) or (block and first_spare <= int(block[1]) < self._blocks))

    def _change(self, name: str) -> Callable[[Tensor], Tensor] | None:
        if name.endswith("ssm_a"):
            return lambda rates: (-rates).log()
        has_one_added = self._architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and "ssm_" not in name
        return (lambda weight: weight - 1) if has_one_added else None

    def _reordered(self, info: TensorInfo) -> TensorInfo:
        part, config = info.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2], self.config
        if self._architecture in _PAIRS_ADJACENT and part in ("attn_q", "attn_k"):
            return replace(info, rows=torch.arange(info.shape[0]).view(-1, config["head_dim"] // 2, 2).mT.flatten())
        keys, heads = config.get("linear_num_key_heads", 0), config.get("linear_num_value_heads", 0)
        if keys == heads or not (part.startswith("ssm_") or part in ("attn_qkv", "attn_gate")) or part == "ssm_norm":
            return info
        # A delta net's value heads are stored in turns of its key heads, and those come first among its channels.
        count = info.shape[part == "ssm_out"]
        first = 2 * keys * config["linear_key_head_dim"] if part in ("attn_qkv", "ssm_conv1d") else 0
        values = torch.arange(first, count).view(heads // keys, keys, -1).transpose(0, 1).flatten()
        index = torch.cat([torch.arange(first), values])
        return replace(info, columns=index) if part == "ssm_out" else replace(info, rows=index)
