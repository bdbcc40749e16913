"""Which description reads which architecture."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, TypeVar

from torch import nn

from graphswitch.models.internals import PreTrainedConfig
from graphswitch.models.parts import Decoder
from graphswitch.models.quantised.compressed_tensors import holds_codes, with_compressed
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense, RoutedLowRank

from .reading import check_parts, check_untouched, refuses_unknown_attributes

IS_BODY_ONLY = "is_body_only"
"""An attribute of a model that is made around a body, and whose logits nobody reads."""
_COMMON_SETTINGS = """vocab_size hidden_size initializer_range use_cache pad_token_id bos_token_id eos_token_id
tie_word_embeddings"""


class Description:
    """Reads one architecture. It is made afresh for each reading, and raises `Unsupported` for what it cannot honour.

    Attributes:
        settings: the fields of the config class that it takes into account, or that change no logits.
        summary: for the manual's table.
    """

    settings: ClassVar[str] = ""
    summary: ClassVar[str] = ""
    keeps_no_cache: ClassVar[bool] = False  # its code predates transformers' caches and forward arguments

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config

    def decoder(self) -> Decoder:
        raise NotImplementedError


D = TypeVar("D", bound=type[Description])
DESCRIPTIONS: dict[str, type[Description]] = {}


def register(*architectures: str) -> Callable[[D], D]:
    """Make a description the one for model classes of these names, as a config's `architectures` gives them."""

    def add(description: D) -> D:
        if not (isinstance(description, type) and issubclass(description, Description)):
            raise TypeError(f"gs.models.register decorates a subclass of gs.models.Description, not {description!r}")
        DESCRIPTIONS.update(dict.fromkeys(architectures, description))
        return description

    if not architectures or not all(isinstance(name, str) for name in architectures):
        raise TypeError('gs.models.register takes the names of classes: @gs.models.register("MyForCausalLM")')
    return add


def description_of(model: nn.Module) -> type[Description]:
    name, home = type(model).__name__, type(model).__module__
    if name not in DESCRIPTIONS:
        raise Unsupported(f"{name} is not a built-in architecture")
    found = DESCRIPTIONS[name]
    if is_built_in(found) and not found.keeps_no_cache and not home.startswith("transformers.models."):
        raise Unsupported(f"{name} comes from {home}, not from transformers; load it without trust_remote_code")
    return found


def read_model(model: nn.Module) -> Decoder:
    """A decoder over the model's own tensors, as they are now. Raises Unsupported if it could differ from stock."""
    decoder = described(model)
    if holds_codes(model):
        try:
            decoder = with_compressed(decoder)
        except ValueError as error:
            raise Unsupported(str(error)) from None
    check_parts(decoder, decoder.dtype, decoder.device)
    return decoder


def described(model: nn.Module) -> Decoder:
    """As `read_model`, but the weights are not looked at, so they may be on the meta device."""
    description = description_of(model)
    check_untouched(model, takes_adapter_names=True)
    check_settings(description, model.config)
    read = refuses_unknown_attributes(_read) if is_built_in(description) else _read  # a user's mistakes are raised
    decoder = read(description, model)
    if any(isinstance(each, RoutedLowRank) for each in decoder.head.linear.adapters):
        raise Unsupported("adapter_names chooses an adapter of the output layer")
    outputs = sum(len(weight.matrix) for weight in decoder.head.linear.weights if isinstance(weight, Dense))
    if outputs not in (0, decoder.vocab) and not vars(model).get(IS_BODY_ONLY):
        raise Unsupported(f"its output layer has {outputs:,} rows, but its embedding has {decoder.vocab:,}")
    return decoder


def _read(description: type[Description], model: nn.Module) -> Decoder:
    return description(model).decoder()


def is_built_in(description: type[Description]) -> bool:
    return description.__module__.startswith("graphswitch.")


def check_settings(description: type, config: Any) -> None:
    classes: tuple[Any, Any] = description, type(config)
    for name, default in _not_understood(*classes):
        if (value := getattr(config, name, default)) != default:
            raise Unsupported(f"the config sets {name} to {value!r}, which is not understood")


@cache
def _not_understood(description: type, config: type) -> list[tuple[str, Any]]:
    """The config's fields that the description does not know, with their defaults. Later versions may add some."""
    known = {name for base in description.__mro__ for name in vars(base).get("settings", "").split()}
    known |= {*_COMMON_SETTINGS.split(), *(field.name for field in dataclasses.fields(PreTrainedConfig))}
    declared = dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    return [(field.name, field.default) for field in declared if field.name not in known]
