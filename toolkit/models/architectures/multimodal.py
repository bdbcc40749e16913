"""Models that see images. Their language model is described, and their vision tower runs its own code."""

from typing import Any, ClassVar

from graphswitch.models.inspection.provenance import is_stock
from graphswitch.models.inspection.reading import activation_of, expect, linears
from graphswitch.models.inspection.registry import Description, check_settings, description_of, register
from graphswitch.models.parts import Attention, Decoder, Mlp
from graphswitch.models.unsupported import Unsupported

from .dense import Ministral3, Mistral, Qwen2
from .gemma import Gemma3, Gemma4, Gemma4Unified
from .hybrids import Qwen35
from .llama import LlamaLike
from .mixtures import Qwen3Moe


class Multimodal(Description):
    """Its `model` puts the tower's results in the places of the image tokens, and calls the language model.

    Attributes:
        readers: the descriptions of the language models that it may hold, by their classes' names.
        token_types: the argument whose values in `whole_types` mark the runs of tokens that see each other both ways.
        sees_whole_images: they do so in every layer, and even beyond its sliding window.
    """

    settings = """text_config vision_config image_token_id video_token_id vision_start_token_id vision_end_token_id"""
    readers: ClassVar[dict[str, type[LlamaLike]]]
    inner: ClassVar[str] = "language_model"
    token_types: ClassVar[str] = "mm_token_type_ids"
    whole_types: ClassVar[tuple[int, ...]] = ()
    sees_whole_images: ClassVar[bool] = False

    def decoder(self) -> Decoder:
        outer = expect(self.model.model, type(self.model).__name__.replace("ForConditionalGeneration", "Model"))
        body = getattr(outer, self.inner)
        name = type(body).__name__
        if (reader := self.readers.get(name)) is None or not is_stock(body, name):
            raise Unsupported(f"its language model, a {name}, is not a built-in architecture")
        if body.config is not self.config.get_text_config():
            raise Unsupported("its language model has another config than its text_config")
        check_settings(reader, body.config)
        return reader(self.model, body).decoder()


def multimodal_description(model: Any) -> type[Multimodal] | None:
    """Its description if that is multimodal, or else None. Raises Unsupported if it has none."""
    description = description_of(model)
    return description if issubclass(description, Multimodal) else None


def _with_bidirectional_images(decoder: Decoder, in_all_layers: bool) -> Decoder:
    """Let an image's tokens see each other both ways: in every layer, or only in the sliding-window layers."""
    layers = []
    for layer in decoder.layers:
        assert isinstance(layer.attention, Attention)
        attention = layer.attention._replace(sees_ahead=in_all_layers or layer.attention.window > 0)
        layers.append(layer._replace(attention=attention))
    return decoder._replace(layers=tuple(layers))


@register("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
class SmolVLM(Multimodal):
    summary = "SmolVLM: Llama, with images"
    settings = "scale_factor"
    readers: ClassVar = {"LlamaModel": LlamaLike}
    inner = "text_model"


@register("Mistral3ForConditionalGeneration")
class MistralWithImages(Multimodal):
    summary = "Mistral Small 3 and Ministral 3, with images"
    settings = (
        "image_token_index projector_hidden_act vision_feature_layer multimodal_projector_bias spatial_merge_size"
    )
    readers: ClassVar = {"MistralModel": Mistral, "Ministral3Model": Ministral3}


@register("Gemma3ForConditionalGeneration")
class Gemma3WithImages(Multimodal):
    summary = "Gemma 3, with images whose tokens see each other"
    settings = "mm_tokens_per_image boi_token_index eoi_token_index image_token_index"
    readers: ClassVar = {"Gemma3TextModel": Gemma3}
    token_types, whole_types = "token_type_ids", (1,)

    def decoder(self) -> Decoder:
        decoder = _with_bidirectional_images(super().decoder(), in_all_layers=True)
        return decoder._replace(head=decoder.head._replace(cap=None))  # transformers' class applies no cap


@register("Gemma4ForConditionalGeneration")
class Gemma4WithImages(Multimodal):
    summary = "Gemma 4, with images and video"
    settings = "audio_config boi_token_id eoi_token_id boa_token_id eoa_token_index audio_token_id"
    readers: ClassVar = {"Gemma4TextModel": Gemma4}
    whole_types = 1, 2

    def decoder(self) -> Decoder:
        decoder, text_config = super().decoder(), self.config.get_text_config()
        placeholders = self.config.image_token_id, self.config.video_token_id, self.config.audio_token_id
        replaced = tuple((id_, text_config.pad_token_id) for id_ in placeholders if id_ is not None)
        decoder = decoder._replace(embedding=decoder.embedding._replace(replaced=replaced))
        if decoder.per_layer is not None:
            embedding = decoder.per_layer.embedding._replace(replaced=replaced)
            decoder = decoder._replace(per_layer=decoder.per_layer._replace(embedding=embedding))
        if text_config.use_bidirectional_attention == "vision":
            return _with_bidirectional_images(decoder, in_all_layers=self.sees_whole_images)
        return decoder


@register("Gemma4UnifiedForConditionalGeneration")
class Gemma4UnifiedWithImages(Gemma4WithImages):
    summary = "Gemma 4 12B, with images and video"
    readers: ClassVar = {"Gemma4UnifiedTextModel": Gemma4Unified}
    sees_whole_images = True


class _Qwen2Text(Qwen2):
    def gated_mlp(self, module: Any) -> Mlp:
        up = linears(expect(module, "Qwen2MLP").gate_proj, module.up_proj)
        return Mlp(up, linears(module.down_proj), activation_of(module.act_fn))


class _Qwen3Text(Qwen3Moe):
    def window(self, index: int) -> int:
        return 0


@register(
    "Qwen2VLForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)
class QwenWithImages(Multimodal):
    summary = "Qwen-VL and Qwen3.5, with images and video in multimodal RoPE"
    readers: ClassVar = {
        "Qwen2VLTextModel": _Qwen2Text,
        "Qwen2_5_VLTextModel": _Qwen2Text,
        "Qwen3VLTextModel": _Qwen3Text,
        "Qwen3VLMoeTextModel": _Qwen3Text,
        "Qwen3_5TextModel": Qwen35,
        "Qwen3_5MoeTextModel": Qwen35,
    }
