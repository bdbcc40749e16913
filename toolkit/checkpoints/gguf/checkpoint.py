"""A GGUF file's tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import math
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
from .file import FloatTensor, TensorInfo, open_tensor, read_header
from .gpt_oss import Expert

_INTERLEAVED_ROPE = "llama", "mistral3", "smollm3", "granite", "granitemoe"  # two adjacent rows turn together
_NORMS_PLUS_ONE = "gemma2", "gemma3", "qwen35", "qwen35moe"
_EXTRA_NAMES = {  # the names that the gguf package's map lacks, by the end of transformers' name
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
}
_FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_GPT_OSS_EXPERTS = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.mlp\.experts\.(?P<kind>\w+)_proj_(?P<part>blocks|scales|bias)"
)
_SAMPLED_ROWS = 64
_IN_THE_CONFIG = re.compile(r"rope_f\w+\.weight")


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__({})
        metadata, tensors = read_header(path)
        self._tensors = dict(tensors)
        self._architecture = metadata.get("general.architecture")
        self.config = config_of(metadata, self._tensors)
        self._block_count = metadata[f"{self._architecture}.block_count"]
        self._tiles: dict[str, list[Tile]] = {}
        for name in tensors:
            module = name.rpartition(".")[0].rpartition(".")[2]
            if module in _FUSED:
                self._split_fused(self._tensors.pop(name), *_FUSED[module])

    @property
    def dtype(self) -> torch.dtype:
        """That of the model that it was made from: the smallest that holds its floating tensors exactly.

        The converter keeps norms in float32, and by default turns bfloat16 matrices into float16. Gemma overflows that.
        """
        floats = {name: info for name, info in self._tensors.items() if info.is_float}
        halves = [FloatTensor(info) for info in floats.values() if info.kind != "F32"]
        if not halves and len(floats) == len(self._tensors):
            return torch.float32
        is_gemma = str(self._architecture).startswith("gemma")
        exact = [torch.bfloat16] if is_gemma else [torch.bfloat16, torch.float16]
        for name, info in floats.items():
            if not name.endswith("ssm_a") and not _IN_THE_CONFIG.fullmatch(name):
                values = FloatTensor(info, self._transform_for(name))[: _SAMPLED_ROWS if info.shape[1:] else None]
                exact = [dtype for dtype in exact if (values.to(dtype) == values).all()]
        if exact or not halves:
            return exact[0] if exact else torch.float32
        largest: torch.dtype = max(halves, key=lambda tensor: math.prod(tensor.shape)).dtype
        return torch.float32 if is_gemma and largest == torch.float16 else largest

    def adjust(self, model: Any) -> None:
        """Llama 3's RoPE comes as a divisor for each pair, and a delta net's rates as exponentials."""
        if self._architecture != "gemma4" and (divisors := self._tensors.get("rope_freqs.weight")) is not None:
            model.model.rotary_emb.inv_freq /= FloatTensor(divisors)[:]
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.data = weight.float()

    def tiles_for(self, model: Any) -> dict[str, list[Tile]]:
        if self._tiles:
            return self._tiles
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        name_map = gguf.get_tensor_name_map(architecture, self.config["num_hidden_layers"])
        unused = set(self._tensors)
        for name, weight in model.state_dict().items():
            if experts := _GPT_OSS_EXPERTS.fullmatch(name):
                self._tiles[name], sources = self._gpt_oss_tiles(experts, weight.shape)
                unused -= set(sources)
            elif sources := self._sources_of(name, name_map):
                self._tiles[name] = self._tiles_of(sources, weight.shape)
                unused -= set(sources)
        if unknown := [name for name in unused if not self._is_spare(name)]:
            raise ValueError(f"its tensor {min(unknown)} is not understood")
        return self._tiles

    def _gpt_oss_tiles(self, name: re.Match[str], shape: torch.Size) -> tuple[list[Tile], list[str]]:
        """The tiles, and the file's tensors that they come from."""
        layer, kinds, part = name["layer"], name["kind"].split("_"), name["part"]
        sources = [f"blk.{layer}.ffn_{kind}_exps.{'bias' if part == 'bias' else 'weight'}" for kind in kinds]
        if lacking := [key for key in sources if key not in self._tensors or self._tensors[key].shape[0] != shape[0]]:
            raise ValueError(f"it lacks {lacking[0]} for {shape[0]} experts")
        tiles = []
        for expert in range(shape[0]):
            key = f"{sources[0]}[{expert}]_{part}"
            self.stored[key] = Expert([self._tensors[source] for source in sources], expert, part, shape[1:])
            tiles.append(Tile(key, start=(expert,) + (0,) * (len(shape) - 1), shape=(1, *shape[1:])))
        return tiles, sources

    def _split_fused(self, info: TensorInfo, first: str, second: str) -> None:
        """The second part of a delta net's fused projection has a row for each value head, or each value channel."""
        second_rows = self.config["linear_num_value_heads"]
        if second == "attn_gate":
            second_rows *= self.config["linear_value_head_dim"]
        first_rows = info.shape[0] - second_rows
        if first_rows < 1:
            raise ValueError(f"{info.name} has too few rows")
        layer = info.name.rsplit(".", 2)[0]
        for part, start, rows in ((first, 0, first_rows), (second, first_rows, second_rows)):
            name, offset = f"{layer}.{part}.weight", info.offset + start * info.row_bytes
            self._tensors[name] = replace(info, name=name, shape=(rows, *info.shape[1:]), offset=offset)

    def _sources_of(self, name: str, name_map: Any) -> list[str]:
        """The file's tensors for one of transformers' weights: one, a gate and an up that lie apart, or none."""
        extra = next((gguf_name for end, gguf_name in _EXTRA_NAMES.items() if name.endswith(f".{end}")), None)
        if extra is None:
            key = name_map.get_name(name, (".weight", ".bias"))
        else:
            layer = name.split(".")[2]
            key = f"blk.{layer}.{extra}"
        if key in self._tensors:
            return [key]
        gate_and_up = [str(key).replace("gate_up", part) for part in ("gate", "up")]
        return gate_and_up if all(part in self._tensors for part in gate_and_up) else []

    def _tiles_of(self, sources: list[str], shape: torch.Size) -> list[Tile]:
        """Each expert of a stack is a tile of its own. Other tensors may be stored without their dims of size one."""
        tiles = []
        for part, key in enumerate(sources):
            info = self._tensors[key]
            if len(info.shape) < 3:
                if info.is_float and _squeezed(shape) == _squeezed(info.shape):
                    info = replace(info, shape=tuple(shape))
                self.stored[key] = open_tensor(self._reordered(info), self._transform_for(key))
                tiles.append(Tile(key, start=(0,) * len(info.shape), shape=info.shape))
                continue
            for expert in range(info.shape[0]):
                matrix = replace(info, shape=info.shape[1:], offset=info.offset + expert * info.row_bytes)
                expert_key = f"{key}[{expert}]"
                self.stored[expert_key] = open_tensor(matrix)
                tiles.append(Tile(expert_key, start=(expert, part * matrix.shape[0], 0), shape=(1, *matrix.shape)))
        return tiles

    def _is_spare(self, name: str) -> bool:
        """Whether a tensor goes into the config, is of an MTP layer, or makes keys or values that its layer shares."""
        if _IN_THE_CONFIG.fullmatch(name):
            return True
        if (block := re.match(r"blk\.(?P<layer>\d+)\.(?P<kv>attn_[kv])?", name)) is None:
            return False
        first_spare = self.config["num_hidden_layers"]
        if block["kv"]:
            first_spare -= self.config.get("num_kv_shared_layers", 0)
        return bool(first_spare <= int(block["layer"]) < self._block_count)

    def _transform_for(self, name: str) -> Callable[[Tensor], Tensor] | None:
        """The function that undoes the converter's change to a tensor's values."""
        if name.endswith("ssm_a"):
            return lambda rates: (-rates).log()
        if self._architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and "ssm_" not in name:
            return lambda weight: weight - 1
        return None

    def _reordered(self, info: TensorInfo) -> TensorInfo:
        """With the permutation that undoes the converter's, if it made one."""
        module, config = info.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2], self.config
        if self._architecture in _INTERLEAVED_ROPE and module in ("attn_q", "attn_k"):
            return replace(info, rows=torch.arange(info.shape[0]).view(-1, config["head_dim"] // 2, 2).mT.flatten())
        key_heads, value_heads = config.get("linear_num_key_heads", 0), config.get("linear_num_value_heads", 0)
        has_value_heads = module in ("attn_qkv", "attn_gate") or (module.startswith("ssm_") and module != "ssm_norm")
        if key_heads == value_heads or not has_value_heads:
            return info
        # The file has one value head of each key head, then the next of each. Queries and keys come before the values.
        channels = info.shape[1] if module == "ssm_out" else info.shape[0]
        first_value = 2 * key_heads * config["linear_key_head_dim"] if module in ("attn_qkv", "ssm_conv1d") else 0
        values = torch.arange(first_value, channels).view(value_heads // key_heads, key_heads, -1)
        order = torch.cat([torch.arange(first_value), values.transpose(0, 1).flatten()])
        return replace(info, columns=order) if module == "ssm_out" else replace(info, rows=order)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
