"""The values that options may take. It imports nothing heavy, so that the command line can check them at once."""

import os
from typing import Literal, NamedTuple


class ModeTraits(NamedTuple):
    """What a mode does. Code asks for one of these, and does not compare a mode's name."""

    switches: bool = True  # it takes over transformers' calls
    uses_kernels: bool = True  # and not the ops' definitions
    captures: bool = False
    compiles: bool = False
    adapts: bool = False  # on the built-in decoder, it captures and drafts once those pay, and never warns

    @property
    def has_eager_bits(self) -> bool:
        """It runs the hand-written kernels and no generated code, whether one by one or replayed."""
        return self.uses_kernels and not self.compiles

    @property
    def runs_op_by_op(self) -> bool:
        return self.uses_kernels and not self.captures


MODES = {
    "auto": ModeTraits(adapts=True),
    "eager": ModeTraits(),
    "graph": ModeTraits(captures=True, compiles=True),
    "replay": ModeTraits(captures=True),
    "reference": ModeTraits(uses_kernels=False),
    "stock": ModeTraits(switches=False, uses_kernels=False),
}
DTYPES = ("bfloat16", "float16", "float32")
PACKED = "lossless"  # the value of `quantize` that rounds nothing
Speculate = Literal["self", "ngram", False] | None
"""The `speculate` option of a scope. None leaves it to the mode."""
_VARIABLE = "DYNAMIC_INFERENCE_MODE"
_TRUE, _FALSE = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_ALIASES = dict.fromkeys(_TRUE, "eager") | dict.fromkeys(_FALSE, "graph")


def checked_mode(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a mode is one of the strings {', '.join(MODES)}, not {name!r}")
    if name.strip().lower() not in MODES:
        raise ValueError(f"unknown mode {name!r}; use one of {', '.join(MODES)}")
    return name.strip().lower()


def flag_from_environment(variable: str) -> bool | None:
    word = os.environ.get(variable, "").strip().lower()
    if word and word not in _ALIASES:
        raise ValueError(f"{variable} is {os.environ[variable]!r}; use one of {' '.join(_TRUE + _FALSE)}")
    return word in _TRUE if word else None


def is_mode_in_environment() -> bool:
    return bool(os.environ.get(_VARIABLE, "").strip())


def mode_from_environment() -> str:
    value = os.environ.get(_VARIABLE, "")
    word = value.strip().lower() or "auto"
    name = _ALIASES.get(word, word)
    if name not in MODES:
        raise ValueError(
            f"{_VARIABLE} is {value!r}; use one of {', '.join(MODES)}, "
            f"or {' '.join(_TRUE)} for eager, or {' '.join(_FALSE)} for graph"
        )
    return name


def check_speculate(value: object) -> None:
    if value is not None and value is not False and not (isinstance(value, str) and value in ("self", "ngram")):
        raise ValueError(f"speculate must be 'self', 'ngram', False or None, but is {value!r}")


def check_dtype(name: object) -> None:
    if name is not None and str(name).removeprefix("torch.") not in DTYPES:
        raise ValueError(f"unknown dtype {name!r}; use one of {', '.join(DTYPES)}")


def check_quantisation(weights: object, cache: object) -> None:
    if weights is not None and not (isinstance(weights, str) and weights in ("int8", "int4", PACKED)):
        raise ValueError(f"quantize must be 'int8', 'int4', 'lossless' or None, but is {weights!r}")
    if cache is not None and not (isinstance(cache, str) and cache == "int8"):
        raise ValueError(f"quantize_cache must be 'int8' or None, but is {cache!r}")
