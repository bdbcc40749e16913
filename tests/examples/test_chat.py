import chat

import graphswitch as gs


def test_each_turn_streams_what_a_fresh_call_gives(smol):
    model, tokenizer = smol
    talk = chat.Chat(model, tokenizer)
    for text in ("My name is Ada.", "What is my name?"):
        with gs.mode(strict=True) as scope:
            pieces = list(talk.reply(text, 16))
            inputs = tokenizer.apply_chat_template(talk.messages[:-1], add_generation_prompt=True, return_tensors="pt")
            with gs.mode(prefix_cache=False):
                fresh = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
        assert (len(pieces) > 2, scope.report.accelerated) == (True, 2)
        assert "".join(pieces) == tokenizer.decode(fresh, skip_special_tokens=True)
