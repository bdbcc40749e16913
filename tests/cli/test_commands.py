import pytest
import torch
from typer.testing import CliRunner

from graphswitch.cli import app
from graphswitch.cli.generate import _Printer
from graphswitch.eager.cpu import INSTRUCTION_SETS


def run(*arguments, **variables):
    return CliRunner().invoke(app, arguments, env=variables)


def test_generate_streams_text_to_stdout_and_speed_to_stderr(mode):
    result = run("generate", "What is the capital of France?", "--max-new-tokens", "9", "--mode", mode)
    assert result.exit_code == 0
    assert result.stdout.startswith("The capital of France is Paris")
    assert "tokens/s" not in result.stdout
    assert f"{mode}: " in result.stderr
    assert "tokens/s" in result.stderr


def test_a_model_without_a_chat_template_continues_the_prompt_and_stops_at_its_context():
    result = run("generate", "a b " * 510 + "a", "--model", "openai-community/gpt2")
    assert result.stdout == " b a b\n"
    assert "stopped at the model's context of 1,024" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the prompt is empty"),
        (["caf\udce9"], "the prompt is not valid"),
        (["hi", "--mode", "eagre"], "unknown mode 'eagre'"),
        (["hi", "--model", "./no/such/[model]"], "cannot load the model './no/such/[model]'"),
        (["a " * 9000], "but the model's context is 8,192; shorten it"),
        (["hi", "--device", "tpu"], "there is no device 'tpu' here"),
        (["hi", "--max-new-tokens", "0"], "max-new-tokens"),
    ],
)
def test_bad_input_is_one_clear_message(arguments, message):
    result = run("generate", *arguments, NO_COLOR="1")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_streamed_pieces_join_to_the_whole_text(smol, capsys):
    text, printer = "你好, wörld 👩‍🚀 [bold]!", _Printer(smol[1])
    for token in smol[1](text)["input_ids"]:
        printer.put(torch.tensor([token]))
    assert capsys.readouterr().out == text


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_doctor_names_the_device_the_instruction_set_and_each_kernel(isa):
    result = run("doctor", GRAPHSWITCH_CPU_ISA=isa)
    assert "device: cpu" in result.stdout
    assert f"instruction set: {isa} " in result.stdout
    assert ["paged_attention", "|", f"cpu/{isa}", "|", "cuda/triton"] in [
        line.split() for line in result.stdout.splitlines()
    ]
