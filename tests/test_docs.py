"""Every Python example in the manual runs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_without_a_fallback(page, python):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    strict = "import warnings, graphswitch\nwarnings.simplefilter('error', graphswitch.FallbackWarning)\n"
    assert python(strict + "\n".join(blocks) + "\nprint('done')").endswith("done\n")


def test_the_generated_tables_are_current():
    rewritten = runpy.run_path(str(ROOT / "docs/generated.py"))["rewritten"]
    for name, row in (("models.md", "| `MistralForCausalLM` |"), ("ops.md", "| `linear` | C++ |")):
        page = (ROOT / "docs" / name).read_text()
        assert row in page
        assert rewritten(page) == page, "run docs/generated.py"
