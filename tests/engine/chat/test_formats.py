"""A model's format is learnt from its template. These templates are small ones in the styles of real families."""

import json

import chatting
import jsonschema
import pytest
import templates
import tokenizers
import transformers as hf
from chatting import HELLO, PERSON, TOOLS

import graphswitch as gs

LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"


def style(calls, listing=LISTING, thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n"):
    return (
        listing + "{% for m in messages %}<|turn|>{{ m.role }}: "
        "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
    )


EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
VALUE = "{{ v if v is string else v | tojson }}"
XML = style(
    EACH + "<tool_call>\n<function={{ f.name }}>{{ '\n' }}{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
)
QUOTED = (
    '{% macro w(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}{% for k, x in v.items() %}'
    '{{ k }}:{{ w(x) }}{{ "," if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ w(x) }}'
    '{{ "," if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}'
)
BARE = style(
    "{% if m.tool_calls[1:] or m.content %}{{ raise_exception('one call alone') }}{% endif %}"
    + EACH
    + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endfor %}'
)
STYLES = {
    "a list with short ids": (
        style(
            "[CALLS][" + EACH + "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
            '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}'
            "{{ ', ' if not loop.last }}{% endfor %}]"
        ),
        "its own, in JSON",
    ),
    "a name and then JSON": (
        style(EACH + "[CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}"),
        "its own, in JSON",
    ),
    "xml": (XML, "its own, in tags"),
    "keys and values": (
        style(
            EACH
            + "<|go|>{{ f.name }}{% for k, v in f.arguments.items() %}<k>{{ k }}</k><v>"
            + VALUE
            + "</v>{% endfor %}<|done|>{% endfor %}"
        ),
        "its own, in tags",
    ),
    "python": (
        style(
            "<|go|>[" + EACH + "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
            "{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|done|>"
        ),
        "its own, in other literals",
    ),
    "own quotes": (
        QUOTED
        + style(
            EACH + "<|go|>call:{{ f.name }}{{ w(f.arguments) }}<|done|>{% endfor %}",
            thought="<|muse|>{{ m.reasoning_content }}<|speak|>",
        ),
        "its own, in other literals",
    ),
    "calls that are only described": (style("", LISTING + "Answer with <|tool_call|>."), "its own, in JSON"),
    "no tools": (style("", ""), "our format"),
}


@pytest.mark.parametrize("name", STYLES)
def test_a_template_conforms(name):
    source, kind = STYLES[name]
    assert templates.summary(templates.check(source, examples=10)) == [kind, "yes"]


WRITE = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
WRITING = [{"type": "function", "function": {"name": "write", "parameters": WRITE}}]
WRITTEN = (
    "<tool_call>\n<function=write>\n<parameter=path>\n7\n</parameter>\n"
    "<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
)


def parts_of(template, says, tools=WRITING, special=("<|turn|>", "<|stop|>"), params=None, **options):
    with gs.Engine(chatting.model(), chatting.tokenizer(template, special), mode="eager") as engine:
        settings = {"max_new_tokens": 400, "logits_processors": chatting.saying(says, engine.tokenizer)}
        stream = engine.chat(HELLO, gs.SamplingParams(**settings | (params or {})), tools=tools, **options)
        return list(stream), stream.reply()


def test_a_string_keeps_its_spaces_its_type_and_a_mention_of_its_closing_mark():
    text = "    a </parameter> b\n\n"
    _, reply = parts_of(XML, WRITTEN.format(text))
    assert templates.calls_of(reply.message) == [("write", {"path": "7", "text": text})] and not reply.content


def test_arguments_stream_as_they_are_written():
    subject, said = templates.Subject(XML), WRITTEN.format("a long text")
    reader = templates.ReplyReader(
        subject.template.reply_format(True), templates.read_tools(WRITING, "auto", True), None
    )
    (first,) = reader.read(templates.Piece(said[: said.index(" text")])).tool_call_deltas
    assert first["function"] == {"name": "write", "arguments": '{"path": "7", "text": "a long'}
    last = reader.read(templates.Piece(said[said.index(" text") :], finish_reason="stop"))
    assert last.tool_call_deltas == [{"index": 0, "function": {"arguments": ' text"}'}}]
    assert last.tool_calls[0]["id"] == first["id"]


@pytest.mark.parametrize(
    "params", [{"max_new_tokens": 95}, {"stop": "\n\n"}, {"stop": "<parameter=text"}, {"stop": "</func"}]
)
def test_a_call_that_is_cut_short_is_text(params):
    parts, reply = parts_of(XML, said := WRITTEN.format("first part\n\nsecond part"), params=params)
    assert not reply.tool_calls and reply.finish_reason != "tool_calls" and said.startswith(reply.content)
    assert "<parameter=path>" in reply.content
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(delta["function"]["arguments"] for part in parts for delta in part.tool_call_deltas))


@pytest.mark.parametrize("template", [XML, BARE, chatting.WITH_TOOLS], ids=["xml", "bare", "json"])
@pytest.mark.parametrize(
    "answer",
    ["Begin with <think> and </think>.", "Write <tool_call> and JSON.", '{"name": "Zoë", "age": 3}', "[1]", "  so \n"],
)
def test_an_answer_that_only_looks_like_marks_is_kept(template, answer):
    reply = parts_of(template, answer)[1]
    assert (reply.content, reply.reasoning, reply.tool_calls) == (answer, "", [])


@pytest.mark.parametrize("opening", ["", "<|python_tag|>"])
def test_a_bare_object_is_a_call_in_any_order_of_its_keys(opening):
    said = opening + '{"parameters": {"path": "a"}, "name": "write"}'
    reply = parts_of(BARE, said, special=("<|turn|>", "<|stop|>", "<|python_tag|>"))[1]
    assert (templates.calls_of(reply.message), reply.content) == ([("write", {"path": "a"})], "")


HARMONY = (
    LISTING + "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{# <|channel|> #}<|start|>assistant"
)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    "head",
    ["<|channel|>commentary to=functions.write <|constrain|>json", " to=functions.write<|channel|>commentary json"],
)
def test_gpt_oss_s_channels_come_apart(head, choice):
    special = "<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|call|>"
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    said = thought + head + '<|message|>{"path": "a"}<|call|>invented'
    reply = parts_of(HARMONY, said, special=special, tool_choice=choice)[1]
    assert (reply.reasoning, reply.content, templates.calls_of(reply.message)) == (
        "Hm.",
        "",
        [("write", {"path": "a"})],
    )
    reply = parts_of(HARMONY, thought + "<|channel|>final<|message|>Yes", (), special, {"choices": ["Yes", "No"]})[1]
    assert (reply.reasoning, reply.content) == ("Hm.", "Yes")


HARD = {
    "type": "object",
    "properties": {"person": {"$ref": "#/$defs/person"}, "note": {"anyOf": [{"enum": ["a"]}, {"type": "null"}]}},
    "required": ["person", "note"],
    "$defs": {"person": PERSON},
}
ONLY_AS_JSON = {
    "type": "object",
    "properties": {"a": {"type": "string", "pattern": "^x[0-9]$"}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "schema", [HARD | {"additionalProperties": False}, ONLY_AS_JSON], ids=["references", "a pattern"]
)
@pytest.mark.parametrize("name", ["xml", "python", "own quotes"])
def test_a_random_model_keeps_to_a_schema_in_any_format(name, schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    tokenizer = chatting.tokenizer(STYLES[name][0], ("<|go|>", "<|done|>", '<|"|>'))
    with gs.Engine(chatting.model(), tokenizer, mode="eager") as engine:
        for seed in range(3):
            opening = chatting.saying("<tool_call>" if name == "xml" else "<|go|>", tokenizer)
            params = gs.SamplingParams(400, temperature=1, seed=seed, logits_processors=opening)
            reply = engine.chat(HELLO, params, tools=tools, tool_choice="required", parallel_tool_calls=False).reply()
            ((_, arguments),) = templates.calls_of(reply.message)
            jsonschema.validate(arguments, schema)


def test_a_turn_ends_where_the_template_ends_it_by_every_route():
    tokenizer, said = chatting.tokenizer(XML, ("<|turn|>", "<|stop|>")), "Hi<|turn|>!<|stop|><|turn|>user: Thanks"
    with gs.Engine(chatting.model(), tokenizer) as engine:

        def params():
            return gs.SamplingParams(40, logits_processors=chatting.saying(said, tokenizer))

        assert engine.chat(HELLO, params()).reply().content == "Hi!"
        assert engine.generate([HELLO], params())[0].text == "Hi!"
        assert engine.submit(engine.prepare(HELLO), params()).result().text == "Hi!"
        assert ["".join(each) for each in engine.stream_group([HELLO], [params(), params()])] == ["Hi!"] * 2


def test_a_reply_gains_no_space_in_front():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "▁a": 1, "</s>": 2, "▁b": 3}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    params, messages = gs.SamplingParams(2, logit_bias={3: 100}), [{"role": "user", "content": "a"}]
    with gs.Engine(chatting.model(), tokenizer) as engine:
        assert engine.chat(messages, params).reply().content == engine.generate([messages], params)[0].text == "b b"
        assert engine.generate("a", params)[0].text == " b b"


def test_phi_4_gets_its_tools_in_the_system_message():
    tools = "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + tools + "<|end|>{% endfor %}<|assistant|>"
    subject = templates.Subject(source)
    assert subject.prompt(HELLO, TOOLS).text.startswith('<|system|><|tool|>[{"name": "greet"')
    said = '<|tool_call|>[{"name": "clock", "arguments": {}}]<|/tool_call|>'
    assert subject.read("", said, TOOLS) == ("", "", [("clock", {})])


def test_past_calls_that_we_write_have_the_model_s_control_tokens_and_a_message_s_stay_text():
    subject = templates.Subject(STYLES["calls that are only described"][0])
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}
    prompt = subject.prompt([*HELLO, called, {"role": "tool", "content": "Noon"}], TOOLS)
    assert '<|tool_call|>[{"name": "clock", "arguments": {}}]' in prompt.text
    assert prompt.inputs.count(subject.tokenizer.convert_tokens_to_ids("<|tool_call|>")) == 2


def test_another_template_can_be_named_and_the_tokenizer_keeps_its_own(tmp_path):
    other, tokenizer = (
        "[{{ messages[0].content }}]",
        chatting.tokenizer({"default": chatting.PLAIN, "short": "S{{ messages[0].content }}"}),
    )
    (file := tmp_path / "other.jinja").write_text(other, encoding="utf-8-sig")
    chatting.tokenizer(other).save_pretrained(tmp_path / "model")
    for given, wanted in [(other, "[Hello]"), (file, "[Hello]"), (tmp_path / "model", "[Hello]"), ("short", "SHello")]:
        with gs.Engine(chatting.model(), tokenizer, chat_template=given) as engine:
            assert tokenizer.decode(list(engine.prepare(HELLO))) == wanted
    assert tokenizer.chat_template["default"] == chatting.PLAIN
    with pytest.raises(ValueError, match="neither a file nor a model"):
        gs.Engine(chatting.model(), tokenizer, chat_template=str(tmp_path / "absent.jinja"))
