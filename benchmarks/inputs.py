"""The models and the text that the benchmarks run on."""

import random
from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())

QUESTIONS = {
    "chat": (
        "My houseplant's leaves are turning yellow. What should I check first?",
        "What is the difference between a virus and a bacterium?",
        "Help me plan a cheap weekend in Lisbon.",
        "Why did the Roman Republic become an empire?",
    ),
    "prose": (
        "Write the opening of a mystery novel that is set on a night train.",
        "Write a letter to a neighbour, thanking her for looking after my dog.",
        "Write an essay on whether cities should ban cars from their centres.",
        "Tell a bedtime story about a fox who is afraid of the dark.",
    ),
    "code": (
        "Write a Python function that merges two sorted lists, and explain its running time.",
        "Write a C program that counts the words in a file.",
        "Write a bash script that renames every .jpeg file in a folder to .jpg.",
        "Write a Python class for a least-recently-used cache.",
    ),
}
"""Written by a model. Nothing was tuned on them."""
TRIAL_QUESTIONS = "How do vaccines work?", "Write a Python function that reverses a linked list."
"""For picking each peer's fastest setting."""


def passages(count: int, fewest: int = 8, most: int = 160, seed: int = 0) -> list[str]:
    """Runs of the text, of `fewest` to `most` words. Short ones are the more common, as in a real collection."""
    words, draw = TEXT.split(), random.Random(seed)
    lengths = [round(fewest * (most / fewest) ** draw.random()) for _ in range(count)]
    starts = [draw.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
