"""Small random models that see images, and prompts for them."""

import tiny
import torch
import transformers as hf

IMAGE, VIDEO, START, END = 90, 91, 92, 93  # no prompt's text has these
_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT |= {"num_hidden_layers": 2, "vocab_size": tiny.VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 24, "patch_size": 4}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_QWEN_IDS = {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}


def _axes(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections)} | more}


_QWEN35 = _axes(3, 3, 2, partial_rotary_factor=0.5)
ARCHITECTURES = {
    "Idefics3": ({"model_type": "llama"}, _SIGLIP, {"scale_factor": 2, "pad_token_id": 0}),
    "SmolVLM": ({"model_type": "llama"}, _SIGLIP, {"scale_factor": 2, "pad_token_id": 0}),
    "Gemma3": (tiny.ARCHITECTURES["Gemma3"], _SIGLIP, {"mm_tokens_per_image": 9}),
    "Gemma4": (
        tiny.ARCHITECTURES["Gemma4"] | {"use_bidirectional_attention": "vision"},
        {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "pooling_kernel_size": 2}
        | {"position_embedding_size": 16},
        {"video_token_id": VIDEO, "audio_token_id": END},
    ),
    "Gemma4Unified": (
        tiny.ARCHITECTURES.get("Gemma4Unified", {}) | {"sliding_window": 9},
        {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 16, "output_proj_dims": 32},
        {"video_token_id": VIDEO, "audio_token_id": END},
    ),
    "Mistral3": (tiny.ARCHITECTURES["Ministral3"] | {"model_type": "ministral3"}, _SIGLIP | {"head_dim": 16}, {}),
    "Qwen2VL": (
        _axes(2, 3, 3),
        {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2},
        _QWEN_IDS,
    ),
    "Qwen2_5_VL": (_axes(2, 3, 3), _QWEN | {"window_size": 8, "fullatt_block_indexes": [1]}, _QWEN_IDS),
    "Qwen3VL": (_axes(4, 2, 2) | {"head_dim": 16}, _QWEN3, _QWEN_IDS),
    "Qwen3VLMoe": (_axes(4, 2, 2) | tiny.ARCHITECTURES["Qwen3Moe"], _QWEN3, _QWEN_IDS),
    "Qwen3_5": (tiny.ARCHITECTURES["Qwen3_5"] | _QWEN35, _QWEN | {"num_position_embeddings": 16}, _QWEN_IDS),
    "Qwen3_5Moe": (tiny.ARCHITECTURES["Qwen3_5Moe"] | _QWEN35, _QWEN | {"num_position_embeddings": 16}, _QWEN_IDS),
}
ARCHITECTURES = {name: parts for name, parts in ARCHITECTURES.items() if hasattr(hf, f"{name}ForConditionalGeneration")}


def model(name, dtype=torch.float32):
    kind, (text, vision, rest) = getattr(hf, f"{name}ForConditionalGeneration"), ARCHITECTURES[name]
    rest = rest | {"image_token_index" if name in ("Gemma3", "Mistral3") else "image_token_id": IMAGE}
    made = kind(kind.config_class(text_config=_TEXT | text, vision_config=dict(vision), **rest))
    made.generation_config = hf.GenerationConfig(pad_token_id=tiny.PAD, bos_token_id=1)
    return tiny.randomised(made, dtype, 0)


def inputs(name, *rows, seed=0):
    """Each row is the lengths of its texts, between each two of which is an image of nine tokens."""
    ids = []
    for lengths in rows:
        texts = [
            [token % IMAGE or 3 for token in tiny.ids(length, seed=index)[0]] for index, length in enumerate(lengths)
        ]
        ids.append(texts[0] + [token for text in texts[1:] for token in (START, *[IMAGE] * 9, END, *text)])
    given, images = tiny.padded(ids), sum(len(lengths) - 1 for lengths in rows)
    types, generator = (given["input_ids"] == IMAGE).long(), torch.Generator().manual_seed(seed)
    if name in ("Idefics3", "SmolVLM"):
        most = max(map(len, rows)) - 1
        is_real = torch.arange(most) < torch.tensor([[len(lengths) - 1] for lengths in rows])
        pixels = torch.rand(len(rows), most, 3, 24, 24, generator=generator) * is_real[..., None, None, None]
        return given | ({"pixel_values": pixels} if images else {})
    if name == "Mistral3":
        pixels, sizes = torch.rand(images, 3, 24, 24, generator=generator), torch.full((images, 2), 24)
        return given | ({"pixel_values": pixels, "image_sizes": sizes} if images else {})
    given["token_type_ids" if name == "Gemma3" else "mm_token_type_ids"] = types
    if not images:
        return given
    if name == "Gemma3":
        return given | {"pixel_values": torch.rand(images, 3, 24, 24, generator=generator)}
    if name.startswith("Gemma4"):
        side = 6 if name == "Gemma4" else 3
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(images, -1, -1)
        pixels = torch.rand(images, 36, 12, generator=generator).view(images, side**2, -1)
        return given | {"pixel_values": pixels, "image_position_ids": places}
    pixels = torch.rand(images * 36, 24, generator=generator)
    return given | {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 6, 6]] * images)}
