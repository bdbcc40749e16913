"""Turns sentences into records, in one batch. The schema guarantees each record's form, but not that it is true.

Usage: python extract.py [a chat model's folder or Hugging Face name]
"""

import json
import sys
from typing import Any

import graphswitch as gs

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "city": {"type": "string", "maxLength": 40},
        "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
    },
    "required": ["name", "city", "year"],
    "additionalProperties": False,
}
# The model does not see the schema, so the prompt has to say what is wanted.
INSTRUCTION = "Give the person's name, city of birth and year of birth as JSON."
TEXTS = ["Ada Lovelace was born in London in 1815.", "Marie Curie was born in Warsaw in 1867."]


def extract(engine: gs.Engine, texts: list[str]) -> list[dict[str, Any]]:
    prompts = [[{"role": "user", "content": f"{text}\n\n{INSTRUCTION}"}] for text in texts]
    results = engine.generate(prompts, gs.SamplingParams(max_new_tokens=128, json_schema=SCHEMA))
    if any(result.finish_reason != "stop" for result in results):
        raise RuntimeError("an answer was cut short, so its JSON is incomplete; raise max_new_tokens")
    return [json.loads(result.text) for result in results]


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with gs.Engine(name, mode="replay") as engine:
        print(*extract(engine, TEXTS), sep="\n")
