"""Property tests generated from an op's input description. Needs the `testing` extra.

```python
def test_my_op():
    gs.testing.check_op(my_op)
```
"""

from importlib.util import find_spec

if find_spec("hypothesis") is None:
    raise ModuleNotFoundError("graphswitch.testing needs Hypothesis; run: pip install hypothesis", name="hypothesis")

from graphswitch.ops.runtime.draw import Draw

from .drawing import arguments
from .properties import check_op, kernel_cases

__all__ = ["Draw", "arguments", "check_op", "kernel_cases"]
