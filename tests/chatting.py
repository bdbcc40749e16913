"""A small random chat model that can write any text, and a way to put words into its mouth."""

import tiny
import tokenizers
import torch
import transformers as hf

VOCAB, END = 288, 2  # the model has more ids than the tokenizer, as real ones do
PLAIN = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }} Use <tool_call>.{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "<s>assistant\n{% if begin %}<think>\n{% elif enable_thinking is false %}<think></think>{% endif %}"
)
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "greet", "description": "Greets.", "parameters": PERSON}},
    {"type": "function", "function": {"name": "clock"}},
]
HELLO = [{"role": "user", "content": "Hello"}]
CALL = '<tool_call>\n{"name": "greet", "arguments": {"name": "Zoë", "age": 3}}\n</tool_call>'


def tokenizer(template=WITH_TOOLS, special=("<think>", "</think>")):
    merges = [("{", '"'), ('"', "}"), ('"', ":"), ("t", "h"), ("th", "e"), ("Ġ", "the")]
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: id_ for id_, name in enumerate(names)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **specials)


def model(name="Llama", **changes):
    return tiny.model(name, **{"vocab_size": VOCAB, "eos_token_id": END, "max_position_embeddings": 2048} | changes)


def saved(folder, **changes):
    model(**changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def saying(text, its_tokenizer):
    """Logits processors under which the model says this and ends, as far as a grammar lets it."""
    ids, start = [*its_tokenizer.encode(text), END], []

    def favour(input_ids, scores):
        start[:] = start or [input_ids.shape[1]]
        wanted = ids[min(input_ids.shape[1] - start[0], len(ids) - 1)]
        return scores + 1000 * (torch.arange(scores.shape[1]) == wanted)

    return [favour]
