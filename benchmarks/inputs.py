"""The models and the text that the benchmarks run on."""

from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
