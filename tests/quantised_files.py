"""Quantised checkpoints of tiny models, in other programs' formats. With each is a model of the same values."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from graphswitch.ops.quantised import Quantised, matrices_of


def _words(codes, bits, places=None):
    """Along the last dim, the first code in the lowest bits."""
    codes = codes.unflatten(-1, (-1, 32 // bits)).long()
    return ((codes if places is None else codes[..., places]) << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _compressed(codes, scales, zeros, groups, bits, symmetric):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32  # which `make gpu` goes without

    def packed(values, dim):
        return pack_to_int32((values - 2 ** (bits - 1)).to(torch.int8), bits, dim)

    parts = {"weight_packed": packed(codes, 1), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    parts |= {} if symmetric else {"weight_zero_point": packed(zeros, 0)}
    return parts | ({"weight_g_idx": groups.int()} if (groups.diff() < 0).any() else {})


def _gptq(codes, scales, zeros, groups, bits, symmetric, less=1):
    stored = _words(zeros.T, bits) - less * _words(torch.ones_like(zeros.T), bits)
    return {"qweight": _words(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": groups.int()}


def _awq(codes, scales, zeros, groups, bits, symmetric):
    places = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes.T, bits, places), "qzeros": _words(zeros.T, bits, places), "scales": scales.T}


WRITERS = {"compressed-tensors": _compressed, "gptq": _gptq, "gptq_v2": lambda *all: _gptq(*all, less=0), "awq": _awq}


def save_safetensors(
    model, folder, method, bits=4, group=32, symmetric=True, shuffled=False, scales=torch.half, skip=()
):
    """Its layers' matrices get random codes."""
    generator, stored = torch.Generator().manual_seed(0), {}
    for key, weight in revert_weight_conversion(model, model.state_dict()).items():
        is_router = key.endswith(("gate.weight", "router.weight", *skip))
        if weight.ndim != 2 or ".layers." not in key or is_router:
            stored[key] = weight.clone()
            continue
        outputs, inputs = weight.shape
        groups = torch.arange(inputs) // (group if group > 0 else inputs)
        groups = groups[torch.randperm(inputs, generator=generator)] if shuffled else groups
        size, middle = (outputs, int(groups.max()) + 1), 2 ** (bits - 1)
        codes = torch.randint(2 * middle, weight.shape, generator=generator)
        zeros = torch.full(size, middle) if symmetric else torch.randint(2 * middle, size, generator=generator)
        own = ((torch.rand(size, generator=generator) + 0.5) * 0.15 / middle).to(scales)
        stored[key] = ((codes - zeros[:, groups]) * own[:, groups].float()).to(weight.dtype)
        parts = WRITERS[method](codes, own, zeros, groups, bits, symmetric)
        stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    widened = folder.with_name(f"{folder.name}-widened")
    for place in (folder, widened):
        model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
        model.config.save_pretrained(place)
    plain = {key: each.contiguous() for key, each in stored.items()}
    save_file(plain, widened / "model.safetensors", {"format": "pt"})
    coded = {key.rpartition(".")[0] + ".weight" for key in plain if key.endswith(("qweight", "_packed"))}
    save_file(
        {key: each for key, each in plain.items() if key not in coded}, folder / "model.safetensors", {"format": "pt"}
    )
    change_config(folder, quantization_config=_config(method, bits, group, symmetric, shuffled, skip))
    return type(model).from_pretrained(widened).eval()


def _config(method, bits, group, symmetric, shuffled, skip):
    if method != "compressed-tensors":
        config = {"quant_method": method.removesuffix("_v2"), "bits": bits, "group_size": group}
        return config | (
            {"version": "GEMM"} if method == "awq" else {"checkpoint_format": method, "desc_act": shuffled}
        )
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group" if group > 0 else "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"group_size": group if group > 0 else None}}}
    ignored = ["lm_head", *(f"re:.*{name.removesuffix('.weight')}" for name in skip)]
    config = {"quant_method": method, "format": "pack-quantized", "quantization_status": "compressed"}
    return config | {"config_groups": groups, "ignore": ignored}


def save_mxfp4(model, folder):
    """A gpt-oss with random codes. The model gets their values."""
    generator = torch.Generator().manual_seed(0)
    model.save_pretrained(folder)
    stored = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            count, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


SCALES_AT = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2]}
SCALES_AT |= {"Q6_K": [208], "Q2_K": [80, 82], "Q3_K": [108], "IQ4_NL": [0], "IQ4_XS": [0], "MXFP4": []}


def random_blocks(kind, shape, seed=0):
    """With the values that the gguf package reads from them, which are about 0.1."""
    random, type_ = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[type_]
    blocks = random.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)
    reach = {
        "Q8_0": 700,
        "Q4_K": 2500,
        "Q5_K": 5000,
        "Q6_K": 14_000,
        "Q2_K": 140,
        "Q3_K": 400,
        "IQ4_NL": 700,
        "IQ4_XS": 13_000,
    }.get(kind, 45 * (1 + ("5" in kind)))
    lows = {"Q4_1": -7.5, "Q5_1": -15.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q2_K": 1.5}.get(kind)
    scales = (random.random((len(blocks), 1)) + 0.5) / reach
    for at in SCALES_AT[kind]:
        blocks[:, at : at + 2] = (scales * (lows if at in (2, 82) else 1)).astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = random.integers(120, 124, len(blocks))
    blocks = blocks.reshape(*shape[:-1], -1)
    return blocks, torch.from_numpy(gguf.dequantize(blocks, type_))


def save_llama_gguf(model, path, kinds, tokenizer=None, change=lambda writer: None, **splitting):
    """Its matrices, a Llama's or a Mixtral's, take the types in turn. `change` may add to the file."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama", **splitting)
    head_dim = config.hidden_size // config.num_attention_heads
    sizes = {"context_length": config.max_position_embeddings, "embedding_length": config.hidden_size}
    sizes |= {"block_count": config.num_hidden_layers, "feed_forward_length": config.intermediate_size}
    sizes |= {"attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads}
    if config.model_type == "mixtral":
        sizes |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
    for name, size in sizes.items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_tokenizer(writer, tokenizer)
    for index, (name, weight) in enumerate(_by_gguf_name(model)):
        kind = kinds[index % len(kinds)] if weight.ndim > 1 and "gate_inp" not in name else "F32"
        rows = torch.arange(len(weight))
        rows = rows.view(-1, 2, head_dim // 2).mT.flatten() if "attn_q" in name or "attn_k" in name else rows
        if kind in SCALES_AT:
            stored, weight[rows] = random_blocks(kind, weight.shape, index)
        else:
            weight.copy_(narrow := weight.to({"F32": torch.float32, "F16": torch.half, "BF16": torch.bfloat16}[kind]))
            stored = narrow[rows].contiguous().view(torch.uint8).numpy()
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind])
    change(writer)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path


def _by_gguf_name(model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if ".experts." not in name:
            yield names.get_name(name, (".weight",)), weight.data
            continue
        parts = name.rpartition(".")[2].split("_")[:-1]
        for part, own in zip(parts, weight.data.chunk(len(parts), 1), strict=True):
            yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", own


def add_tokenizer(writer, tokenizer, splitting="smollm"):
    if tokenizer is None:
        return writer.add_tokenizer_model("none")
    ids, added = range(len(tokenizer)), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([gguf.TokenType.CONTROL if id_ in added else gguf.TokenType.NORMAL for id_ in ids])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def decoder_of(engine):
    return engine._open().read().target.decoder


def coded_weights(engine):
    return [
        leaf
        for leaf in tree_leaves(decoder_of(engine), lambda x: isinstance(x, Quantised))
        if isinstance(leaf, Quantised)
    ]


def values_of(weight, inputs):
    values, order = matrices_of(weight)[..., :inputs], weight.order
    return values if order is None else values[..., order.argsort()]


def distance(logits, expected):
    """The median over positions, since near ties between experts may go either way."""
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())
