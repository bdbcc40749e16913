"""`graphswitch generate`: its options, for one prompt or for a file of them."""

import csv
import gc
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from graphswitch.engine.parallel.torchrun import is_first_rank
from graphswitch.engine.params import MAX_GRAMMAR_LENGTH, SamplingParams

from .files.fingerprints import Fingerprints
from .files.input_file import read_requests
from .files.input_formats import InputOptions
from .files.output_file import IfExists, OutputFile
from .files.output_formats import check_output_name
from .files.template import Template
from .files.text_file import STANDARD_INPUT
from .flags import given_values, note_unused_seed, refuse_flags
from .options import (
    DEFAULT_MODEL,
    ChatTemplate,
    Column,
    Device,
    Dtype,
    Encoding,
    Mode,
    Model,
    Quantize,
    QuantizeCache,
    RankTimeout,
    Revision,
    Sheet,
    Speculate,
    Subfolder,
    System,
    TensorParallel,
    engine_options,
    located,
)
from .terminal import refusing

_SAMPLING_FLAGS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")
_FILE_FLAGS = (
    "output",
    "resume",
    "overwrite",
    "save_logits",
    "column",
    "sheet",
    "encoding",
    "max_batch_size",
    "max_prefill_tokens",
    "num_blocks",
)


def _sampling_option(text: str) -> Any:
    return Option(help=text, rich_help_panel="Sampling")


def _file_option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="With --input")


def generate(
    context: typer.Context,
    prompt: Annotated[
        str | None, typer.Argument(help="A chat model takes it as the user's message; others continue it.")
    ] = None,
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    subfolder: Subfolder = None,
    chat_template: ChatTemplate = None,
    mode: Mode = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    quantize_cache: QuantizeCache = None,
    speculate: Speculate = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    max_new_tokens: Annotated[
        int, Option(min=1, help="The most tokens to generate.", rich_help_panel="Sampling")
    ] = 256,
    temperature: Annotated[float, _sampling_option("0 is greedy.")] = 0.0,
    top_k: Annotated[int, _sampling_option("Needs a temperature; 0 is off.")] = 0,
    top_p: Annotated[float, _sampling_option("Needs a temperature; 1 is off.")] = 1.0,
    min_p: Annotated[float, _sampling_option("Needs a temperature; 0 is off.")] = 0.0,
    repetition_penalty: Annotated[float, _sampling_option("1 is off.")] = 1.0,
    seed: Annotated[int | None, _sampling_option("For a file's first prompt; each later one gets the next.")] = None,
    stop: Annotated[list[str] | None, _sampling_option("End before this text; may be repeated.")] = None,
    source: Annotated[
        Path | None, _file_option("Text, JSON Lines, CSV, TSV, xlsx or Parquet; - is standard input.", "--input")
    ] = None,
    output: Annotated[
        Path | None, _file_option("A .csv, .tsv or .parquet file, or else JSON Lines; by default standard output.")
    ] = None,
    resume: Annotated[bool, _file_option("Keep the results that the output has, and do the rest.", "--resume")] = False,
    overwrite: Annotated[bool, _file_option("Replace an output that exists.", "--overwrite")] = False,
    max_batch_size: Annotated[int | None, _file_option("The most prompts in a step.")] = None,
    max_prefill_tokens: Annotated[int | None, _file_option("The most prompt tokens in a step.")] = None,
    num_blocks: Annotated[int | None, _file_option("The size of the cache, in blocks of 32 tokens.")] = None,
    save_logits: Annotated[Path | None, _file_option("A folder for each step's logits.")] = None,
    tensor_parallel: TensorParallel = None,
    rank_timeout: RankTimeout = None,
    system: System = None,
    template: Annotated[
        str | None, Option(help="Text in which {text} stands for each prompt, and {name} for a column.")
    ] = None,
    column: Column = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    choices: Annotated[str | None, _sampling_option("Each answer is one of these, as in yes,no,unsure.")] = None,
    schema: Annotated[
        str | None, _sampling_option("A JSON schema that each answer keeps to, or a file of one.")
    ] = None,
) -> None:
    """Stream a model's answer to one prompt, or run a file of prompts."""
    advice = f"; finished results are kept, so add --resume to carry on with {output}"
    with refusing(ValueError, TypeError, IndexError, OSError), ExitStack() as stack:
        flags = given_values(context, _SAMPLING_FLAGS)
        flags |= {"json_schema": _schema(schema), "choices": _choices(choices)}
        # With a file, its lines may give the temperature that the other flags need.
        defaults: dict[str, Any] = {} if source is None else {"temperature": temperature}
        params = SamplingParams(**(defaults | flags))
        flags["json_schema"] = params.json_schema
        limits = {"max_batch_size": max_batch_size, "max_prefill_tokens": max_prefill_tokens, "num_blocks": num_blocks}
        limits = {name: value for name, value in limits.items() if value is not None}
        if (prompt is None) == (source is None):
            raise ValueError("give either a prompt or --input FILE")
        if source is None:
            refuse_flags(context, _FILE_FLAGS, "is for a file of prompts; use --input FILE, or leave it out")
        check_output_name(output)
        if_exists = _if_output_exists(output, resume, overwrite, save_logits)
        if raw and chat_template is not None:
            raise ValueError("--chat-template cannot go with --raw; leave one out")
        if raw and system is not None:
            raise ValueError("--system cannot go with --raw; put the text in --template")
        options = engine_options(mode, device, dtype, quantize, quantize_cache, speculate, chat_template)
        input_options = InputOptions(encoding, column, None if template is None else Template(template), system, sheet)
        if prompt is not None:
            _check_prompt(prompt, template, system)
            note_unused_seed(seed, params.temperature > 0)
            if input_options.template is not None:
                prompt = input_options.template.over([]).around(prompt, {})
        elif source is not None and is_first_rank():
            requests = read_requests(source, flags, input_options)
            note_unused_seed(seed, any(line.params.temperature for line in requests.lines))
            if output is not None and output.is_file() and output.samefile(_path_of(source)):
                raise ValueError("--output is the input file; name another")
            settings = {
                "model": model,
                "raw": raw,
                "dtype": dtype,
                "quantize": quantize,
                "quantize_cache": quantize_cache,
            }
            settings |= {
                name: value for name, value in asdict(params).items() if name not in ("logits_processors", "adapter")
            }
            results = stack.enter_context(OutputFile(output, if_exists, requests, settings, Fingerprints(raw, system)))

        from graphswitch.core.request import NoValidToken

        from .answer import answer
        from .batch import run_file
        from .model import quiet_unless_watched
        from .ranks import parallel_options, reporting_rank_failure, run_worker

        if not gc.isenabled():  # `main` has kept it off for the imports
            gc.freeze()
            gc.enable()
        quiet_unless_watched()
        stack.enter_context(refusing(NoValidToken))
        stack.enter_context(reporting_rank_failure(advice if output and not save_logits else ""))
        options |= limits | parallel_options(tensor_parallel, rank_timeout)
        model = located(model, revision, subfolder)
        if not is_first_rank():
            return run_worker(model, options)
        if source is not None:
            raise typer.Exit(run_file(source, requests.lines, results, raw, system, save_logits, model, options))
        answer(prompt or "", params, raw, system, model, options)


def _if_output_exists(output: Path | None, resume: bool, overwrite: bool, save_logits: Path | None) -> IfExists:
    if overwrite and output is None:
        raise ValueError("--overwrite needs --output")
    if not resume:
        return "overwrite" if overwrite else "refuse"
    if overwrite or output is None:
        raise ValueError("--resume needs --output, and cannot go with --overwrite")
    if save_logits is not None:
        raise ValueError("--save-logits cannot go with --resume, since the files hold all prompts' logits together")
    return "resume"


def _path_of(source: Path) -> Path:
    return Path("/dev/stdin") if source == STANDARD_INPUT else source


def _schema(given: str | None) -> Any:
    """JSON, or the path of a file of it."""
    if given is None or given.lstrip().startswith("{"):
        return given
    with Path(given).open("rb") as file:
        data = file.read(4 * MAX_GRAMMAR_LENGTH + 1)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"--schema {given} is not JSON of at most {MAX_GRAMMAR_LENGTH:,} characters ({error})"
        ) from None


def _choices(given: str | None) -> list[str]:
    """As a row of CSV, so that a choice with a comma goes in double quotes."""
    if given is None:
        return []
    choices = [each.strip() for row in csv.reader(given.splitlines(), skipinitialspace=True) for each in row]
    if len(choices) < 2 or not all(choices):
        raise ValueError(
            f"--choices takes two or more answers with commas between, as in yes,no, but has {given[:99]!r}"
        )
    return choices


def _check_prompt(prompt: str, *others: str | None) -> None:
    if not prompt.strip():
        raise ValueError("the prompt is empty; give some text")
    # Python turns an argument's undecodable bytes into lone surrogates.
    if any("\ud800" <= character <= "\udfff" for text in (prompt, *others) for character in text or ""):
        raise ValueError(f"the prompt is not valid {sys.getfilesystemencoding()}; convert it first")
