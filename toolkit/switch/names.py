"""Mode names and flags, from an argument or from the environment."""

import os

from graphswitch.ops.scope import MODES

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


def mode_from_environment() -> str:
    value = os.environ.get(_VARIABLE, "")
    word = value.strip().lower() or "eager"
    name = _ALIASES.get(word, word)
    if name not in MODES:
        raise ValueError(
            f"{_VARIABLE} is {value!r}; use one of {', '.join(MODES)}, "
            f"or {' '.join(_TRUE)} for eager, or {' '.join(_FALSE)} for graph"
        )
    return name
