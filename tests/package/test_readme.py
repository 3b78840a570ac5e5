"""The README's code runs."""

import re

from support import ROOT


def test_example():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    names = {}
    exec(code, names)
    assert names["h"].grad.shape == (4, 4)
    assert names["streams"].isfinite().all()
    assert names["s"].shape == (16, 8)
