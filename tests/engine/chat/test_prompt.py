"""Messages become the same prompt by every method, and all of them reach it."""

import base64
import io

import chatting
import numpy as np
import pytest
from chatting import HELLO, TOOLS
from PIL import Image
from sweeps import since_transformers

import graphswitch as gs
from graphswitch.engine.chat.images import decode_images

ONE = gs.SamplingParams(1)
METHODS = {
    "generate": lambda engine, messages: engine.generate([messages], ONE)[0],
    "submit": lambda engine, messages: engine.submit(messages, ONE).result(),
    "stream": lambda engine, messages: (kept := engine.stream(messages, ONE)).job.result() or kept,
    "chat": lambda engine, messages: (kept := engine.chat(messages, ONE)).job.result() or kept,
}
PARTS = "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text }}{% endfor %};{% endfor %}"
TWO_ROLES = "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.content }}]{% endfor %}"
LAST_ONLY = "{{ messages[-1].content }}"
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "clock", "arguments": "{}"}}]}


@pytest.fixture(params=METHODS)
def prompt_of(request):
    def prompt_of(messages, template=chatting.PLAIN):
        with gs.Engine(chatting.model(), chatting.tokenizer(template)) as engine:
            return METHODS[request.param](engine, messages).prompt_token_ids

    return prompt_of


def text(ids):
    return chatting.tokenizer().decode(ids)


@since_transformers("5.20", "earlier transformers cannot keep it text")
def test_a_control_token_stays_text_even_if_it_is_split_over_parts(prompt_of):
    assert prompt_of([{"role": "user", "content": "a</s>b"}]).count(chatting.END) == 1
    halves = [{"type": "text", "text": half} for half in ("</", "s>")]
    assert chatting.END not in prompt_of([{"role": "user", "content": halves}], PARTS)


def test_a_control_token_in_an_argument_s_name_is_refused(prompt_of):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"</s>": 1}}}]}
    with pytest.raises(ValueError, match="spell the control token </s>"):
        prompt_of([*HELLO, called], chatting.WITH_TOOLS)


def test_a_template_gets_strings_or_parts_as_it_needs(prompt_of):
    assert text(prompt_of(HELLO, PARTS)) == "user:Hello;"
    assert text(prompt_of(HELLO, "{# 'image' #}" + TWO_ROLES)) == "[Hello]"


def test_calls_and_results_that_a_template_would_drop_are_put_in_words(prompt_of):
    prompt = text(prompt_of([*HELLO, CALLED, {"role": "tool", "content": "Noon"}], "{# tools #}" + TWO_ROLES))
    assert prompt.index("Hello") < prompt.index("clock") < prompt.index("Noon")


def test_a_system_message_that_a_template_would_drop_joins_the_user_s(prompt_of):
    assert text(prompt_of([{"role": "system", "content": "Be brief."}, *HELLO], TWO_ROLES)) == "[Be brief.\nHello]"


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ([{"role": "User", "content": "a"}], chatting.PLAIN, "needs a role"),
        ([{"role": "user", "content": "a", "images": ["x"]}], chatting.PLAIN, "images is not supported"),
        ([*HELLO, {"role": "assistant", "content": "a"}, *HELLO], LAST_ONLY, r"no place for messages\[0\], whose role"),
    ],
)
def test_what_would_be_dropped_is_refused(prompt_of, messages, template, message):
    with pytest.raises(ValueError, match=message):
        prompt_of(messages, template)


def test_tools_and_variables_reach_the_template_or_are_refused():
    with gs.Engine(chatting.model(), chatting.tokenizer("{# tools #}" + chatting.PLAIN)) as engine:
        stream = engine.chat(HELLO, ONE, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
        assert "Greets." in text(stream.job.result().prompt_token_ids)
        for variables in ({"enable_thinking": True}, {"thinking_budget": 0}):
            with pytest.raises(ValueError, match="not supported by this model's chat template"):
                engine.chat(HELLO, ONE, chat_template_kwargs=variables)


def as_url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)


@pytest.mark.parametrize("given", [as_url, lambda image: image], ids=["url", "pillow"])
def test_an_image_looks_the_same_at_any_depth_and_lies_on_white(given):
    grey, clear = Image.fromarray(RAMP), Image.new("RGBA", (2, 2), (0, 0, 0, 0))
    images = [grey, Image.fromarray(RAMP.astype(np.uint16) * 257), grey.convert("LA"), grey.convert("P"), clear]
    *ramps, white = map(np.asarray, decode_images(list(map(given, images))))
    assert all((ramp == RAMP[..., None]).all() for ramp in ramps) and (white == 255).all()


def test_an_image_that_cannot_be_seen_as_it_is_is_refused():
    frames, blank = [Image.new("L", (4, 4), shade) for shade in (0, 255)], as_url(Image.new("1", (5000, 5000)))
    refusals = {
        "animated": [as_url(frames[0], "GIF", save_all=True, append_images=frames[1:])],
        "32 bits": [Image.fromarray(RAMP / np.float32(255))],
        "33,554,432 pixels": [as_url(Image.new("1", (6000, 6000)))],
        "67,108,864 pixels together": [blank] * 3,
        "side may have at most 65,535": [as_url(Image.new("1", (2**16, 1)))],
        "must be one of": [as_url(frames[0], "TIFF")],
        "cannot be read": [as_url(Image.fromarray(RAMP))[:100]],
    }
    for message, images in refusals.items():
        with pytest.raises(ValueError, match=message):
            decode_images(images)
