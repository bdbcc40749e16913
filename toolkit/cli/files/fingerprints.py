"""Ties a stored result to the prompt, the settings and the model that made it.

A fingerprint is a digest of each of the three, joined by hyphens. It is stored, so how it is made must never change.
"""

from typing import Any

from graphswitch.choices import PACKED
from graphswitch.engine.params import SamplingParams

from .input_file import Line, digest_of

_DEFAULTS = vars(SamplingParams())


class Fingerprints:
    def __init__(self, raw: bool, system: str | None) -> None:
        self._raw, self._system = raw, system

    def of_prompt(self, line: Line) -> str:
        is_raw = (self._raw or line.is_raw) and isinstance(line.prompt, str)
        return digest_of([line.prompt, is_raw, self._system], size=8)

    def of_settings(self, line: Line) -> str:
        """Defaults are left out, so that a later version may add settings."""
        given = {name: value for name, value in vars(line.params).items() if value != _DEFAULTS[name]}
        if not line.params.temperature:
            given.pop("seed", None)
        return digest_of(given, size=4)


def of_model(files_digest: str, options: dict[str, Any], lossy_rule: Any, chat_template: str | None) -> str:
    """Options that change only the last bits, such as the mode and the number of ranks, are left out."""
    weights = None if options["quantize"] == PACKED else options["quantize"]
    facts = [files_digest, options["dtype"], weights, options["quantize_cache"], lossy_rule]
    return digest_of(facts if chat_template is None else [*facts, chat_template], size=4)
