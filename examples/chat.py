"""A streaming chat. The prefix cache spares it reading earlier turns again. Only the decorator is graphswitch's.

Usage: python chat.py [a chat model's folder or Hugging Face name]; an empty line ends it.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

import graphswitch as gs


class Chat:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.messages: list[dict[str, str]] = []

    @gs.inference
    def reply(self, text: str, max_new_tokens: int = 256) -> Iterator[str]:
        self.messages.append({"role": "user", "content": text})
        inputs = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True, return_tensors="pt")
        streamer = TextIteratorStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self.model.generate, **inputs, streamer=streamer, max_new_tokens=max_new_tokens)
            running.add_done_callback(lambda _: streamer.on_finalized_text("", stream_end=True))  # even after an error
            pieces = []
            for piece in streamer:
                pieces.append(piece)
                yield piece
        running.result()  # which raises if generate did
        self.messages.append({"role": "assistant", "content": "".join(pieces)})


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = Chat(AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name))
    print("> ", end="", flush=True)
    while line := sys.stdin.readline().strip():
        for piece in chat.reply(line):
            print(piece, end="", flush=True)
        print("\n> ", end="", flush=True)
