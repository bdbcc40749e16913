"""A chat about a document. The model reads it once, or twice if it has under 384 tokens, and later turns reuse that.

Usage: python document_chat.py DOCUMENT [a chat model's folder or Hugging Face name]; an empty line ends it.
"""

import sys
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import graphswitch as gs


class DocumentChat:
    def __init__(self, model: Any, tokenizer: Any, document: str) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.messages = [{"role": "system", "content": f"Answer questions about this document.\n\n{document}"}]

    @gs.inference(mode="replay")
    def ask(self, question: str, max_new_tokens: int = 128) -> str:
        """Each call sends the whole conversation, and the prefix cache skips the part that it has seen."""
        self.messages.append({"role": "user", "content": question})
        inputs = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True, return_tensors="pt")
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens)
        answer: str = self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        self.messages.append({"role": "assistant", "content": answer})
        return answer


def main(path: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    document = Path(path).read_text(encoding="utf-8")
    chat = DocumentChat(AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name), document)
    print("> ", end="", flush=True)
    while question := sys.stdin.readline().strip():
        with gs.mode() as scope:
            print(chat.ask(question))
        print(f"[{scope.report.reused_tokens} tokens reused]\n> ", end="", flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
