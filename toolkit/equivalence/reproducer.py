"""Writes a finding as a folder: its tensors, and a small script that fails in the same way."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.inductor import INDUCTOR
from graphswitch.ops.runtime.oracle import tolerances

from .audit import Finding

_OP_SCRIPT = '''"""Runs one op on the inputs for which it was wrong, and fails for as long as it still is."""

import importlib
import sys
from pathlib import Path

import torch

import graphswitch as gs


def load(device):
    weights = [gs.ops.Dense, gs.ops.LowRank, gs.ops.Packed, gs.ops.Quantised]
    with torch.serialization.safe_globals(weights):
        return torch.load(Path(__file__).with_name("tensors.pt"), map_location=device, weights_only=True)


case = load("cpu")
print(case["summary"])
for folder, module in case["modules"]:  # the modules that define the op and register its kernel
    sys.path.append(folder)
    importlib.import_module(module)
op = getattr(sys.modules.get(case["home"]), case["op"], None)


def tensors_in(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value.cpu()] if isinstance(value, torch.Tensor) else []


def run(mode):
    arguments = load(case["device"])["arguments"]
    with gs.mode(mode, invariant=case["invariant"]) as scope, torch.no_grad():
        output = op(**arguments)
    return tensors_in([output, [arguments[name] for name in op.mutates]]), scope.report.kernels[op.name]


results, kernels = run(case["mode"]) if op else (None, ())
if case["kernel"] not in kernels:
    print(f"{case['kernel']} cannot be imported here, so this is what it gave at the time. Import it above to run it.")
    results = case["observed"]
expected = run("reference")[0] if op else case["expected"]
for actual, wanted, (rtol, atol) in zip(results, expected, case["tolerances"]):
    torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol, equal_nan=True)
print("It now agrees with its definition.")
'''

_RESULTS_SCRIPT = '''"""Compares what two modes gave for the same tokens. A capture ends with its process."""

from pathlib import Path

import torch

case = torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)
print(case["summary"])
torch.testing.assert_close(case["observed"], case["expected"], rtol=0, atol=0, equal_nan=True)
'''


def write_op_case(finding: Finding, mode: str, invariant: bool, parent: Path | None) -> str:
    op, arguments, observed = finding.op, finding.arguments, finding.observed
    assert op is not None and arguments is not None and observed is not None
    homes = [op.definition.__module__, *(kernel.module for kernel in op.kernels if kernel.name == finding.kernel)]
    expected, allowed = tolerances(op, arguments)
    case = {
        "op": op.name,
        "home": op.definition.__module__,
        "modules": [found for home in dict.fromkeys(homes) if (found := _importable(home))],
        "kernel": finding.kernel,
        "mode": _mode_that_runs(finding.kernel, mode),
        "device": finding.device,
        "invariant": invariant,
        "arguments": arguments,
        "observed": list(observed.values()),
        "expected": [expected[name] for name in observed if name in expected],
        "tolerances": list(allowed.values()),
    }
    return _write(_OP_SCRIPT, finding, case, parent)


def write_results_case(finding: Finding, observed: list[Tensor], expected: list[Tensor], parent: Path | None) -> str:
    return _write(_RESULTS_SCRIPT, finding, {"observed": observed, "expected": expected}, parent)


def _mode_that_runs(kernel: str | None, found_in: str) -> str:
    """Only `graph` runs Inductor's kernels. A hand-written one needs no compiler, even if it was found in `graph`."""
    if kernel == INDUCTOR:
        return "graph"
    return "eager" if found_in == "graph" else found_in


def _importable(name: str) -> tuple[str, str] | None:
    """The folder from which a module is imported, and its name. A main script would run again, so it is left out."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None or name == "__main__" or name.startswith("graphswitch."):
        return None
    path = Path(file).resolve()
    module = path.parent if path.stem == "__init__" else path.with_suffix("")
    parts = tuple(name.split("."))
    if module.parts[-len(parts) :] != parts:  # it was loaded under a name that is not its path
        return None
    return str(module.parents[len(parts) - 1]), name


def _write(script: str, finding: Finding, case: dict[str, Any], parent: Path | None) -> str:
    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="graphswitch-fault-", dir=parent))
    fault = finding.fault
    torch.save(case | {"summary": f"{fault.op or fault.cause}: {fault.detail}"}, folder / "tensors.pt")
    (folder / "reproduce.py").write_text(script)
    return str(folder / "reproduce.py")
