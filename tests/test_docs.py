"""The manual's examples run, its links lead somewhere, and it leaves out no variable, flag or public name."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import typer
from sweeps import has_transformers

import graphswitch as gs
from graphswitch.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
REFERENCE = PAGES[ROOT / "docs/reference.md"]
NOT_TASKS = {"reference", "performance", "architecture", "development"}
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)

# The imports take longer than most pages do, so they are paid for once. A fork keeps each page from the others.
EACH_PAGE = """
import os, runpy, sys, warnings
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # other tests have the other cores, and a waiting thread spins
import graphswitch.cli
from transformers import GPT2LMHeadModel, LlamaForCausalLM

warnings.simplefilter("error", graphswitch.FallbackWarning)
for script in sorted(Path.cwd().glob("*/page.py")):
    if (child := os.fork()) == 0:
        os.chdir(script.parent)
        runpy.run_path(str(script), run_name="__main__")
        script.with_name("done").touch()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, f"an example in {script.parent.name}.md failed"
"""
IN_PROCESS = (
    "import shlex, graphswitch.cli\nassert not graphswitch.cli.app(shlex.split({!r})[1:], standalone_mode=False)"
)
IN_A_SHELL = "import subprocess\nsubprocess.run({!r}, shell=True, check=True)"
COMMANDS = {"graphswitch": IN_PROCESS, "echo": IN_A_SHELL}  # the others, such as make, build or install


def blocks(text, language):
    return [code for kind, code in BLOCK.findall(text) if kind == language]


def script_of(text):
    lines = [line for block in blocks(text, "sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = [COMMANDS[word].format(line) for line in lines if (word := line.partition(" ")[0]) in COMMANDS]
    return "\n".join([*blocks(text, "python"), *commands])


def test_each_pages_examples_run_in_order_without_a_fallback(python, tmp_path):
    scripts = {page.stem: script for page, text in PAGES.items() if (script := script_of(text))}
    if not has_transformers("5.18"):
        del scripts["models"]  # which gives an engine an image
    for name, script in scripts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "page.py").write_text(script)
    python(EACH_PAGE)
    assert {path.parent.name for path in tmp_path.glob("*/done")} == scripts.keys() >= {"README", "batch"}
    assert '"id": 7' in (tmp_path / "batch/results.jsonl").read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem not in NOT_TASKS], ids=lambda page: page.stem)
def test_each_task_page_begins_with_an_example_that_is_run(page):
    first = BLOCK.search(PAGES[page])
    assert len(re.findall(r"^#+ ", PAGES[page][: first.start()], re.MULTILINE)) == 1
    is_server = page.stem == "serve" and first[2].startswith("$ graphswitch serve")  # server/test_command.py runs it
    assert script_of(first[0]) or is_server


def anchors(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)\s:]+)\)", BLOCK.sub("", PAGES[page])):
        file, _, anchor = link.partition("#")
        yield link, (page.parent / file).resolve() if file else page, anchor


def test_links_and_anchors_resolve():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target.read_text()))
    ]
    assert broken == []


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", PAGES[ROOT / "docs/architecture.md"])
    assert "core/core.py" in named
    assert [name for name in named if not any((folder / name).exists() for folder in (ROOT, ROOT / "toolkit"))] == []


def test_the_readme_leads_to_every_page():
    linked = {target for _, target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES} - linked <= {(ROOT / "README.md").resolve()}


def test_the_make_targets_that_the_manual_names_exist():
    named = {target for text in PAGES.values() for target in re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)}
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("*/*.mk")])
    assert {"demo", "test"} <= named <= set(re.findall(r"^([\w-]+):", rules, re.MULTILINE))


def test_the_generated_tables_are_current():
    rewritten = runpy.run_path(str(ROOT / "docs/generated.py"))["rewritten"]
    for row in (
        "`MistralForCausalLM`",
        "`linear`",
        "`--raw`",
        "`--dtype`",
        "`gs.verify`",
        "`max_batch_size` | `64`",
    ):
        assert f"\n| {row} |" in REFERENCE
    assert [page.name for page, text in PAGES.items() if rewritten(text) != text] == [], "run docs/generated.py"


def test_the_reference_has_every_command_and_flag():
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`graphswitch {name}" in REFERENCE
        assert not command.params or f"<!-- flags {name}, by docs/generated.py -->" in REFERENCE


def test_the_reference_has_every_environment_variable():
    """A name may reach `os.environ` through a constant or a function, so each such string in those files counts."""
    files = [path for folder in ("toolkit", "graphs", "eager", "ops") for path in (ROOT / folder).rglob("*")]
    sources = [path.read_text() for path in files if path.suffix in (".py", ".cpp", ".h")]
    readers = [text for text in sources if re.search(r"os\.environ|getenv|flag_from_environment", text)]
    names = {name for text in readers for name in re.findall(r'(?<!sysconf\()"([A-Z][A-Z0-9_]{2,})"', text)}
    assert {"DYNAMIC_INFERENCE_MODE", "SPECULATE_VERIFY_USE_TOPK", "CXX"} <= names
    assert [name for name in sorted(names) if f"| `{name}` |" not in REFERENCE] == []


def test_the_reference_lists_exactly_the_public_names():
    cells = re.findall(r"^\| (`gs\..*?) \|", REFERENCE, re.MULTILINE)
    listed = re.findall(r"`gs\.(\w+)`", " ".join(cells))
    assert sorted(listed) == sorted([*gs.__all__, "testing"])


@pytest.mark.parametrize(
    ("names", "pages"),
    [
        (gs.ops.__all__, ["reference"]),
        (gs.models.__all__, ["models"]),
        (gs.testing.__all__, ["ops"]),
        (list(inspect.signature(gs.Engine).parameters), ["reference"]),
        (list(inspect.signature(gs.SamplingParams).parameters), ["reference"]),
        (list(inspect.signature(gs.inference).parameters)[1:], ["decorator"]),
    ],
    ids=["ops", "models", "testing", "Engine", "SamplingParams", "inference"],
)
def test_each_public_name_and_option_is_on_its_page(names, pages):
    text = "".join(BLOCK.sub("", text) for page, text in PAGES.items() if page.stem in pages)
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", text))))
    assert [name for name in names if name not in quoted] == []
