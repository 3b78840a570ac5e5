"""Takes pip's place for the tests of build.sh: it logs each call, and "installs" a few lines for each package."""

import os
import sys
import sysconfig
from pathlib import Path

TORCH = """
import types
class Version(str):
    def __lt__(self, other):
        return [int(part) for part in self.split(".")[:2]] < [int(part) for part in other.split(".")]
__version__, version = Version({0!r}), types.SimpleNamespace(cuda={1!r}, hip=None)
"""
TOOL = "import os, sys; print('ran', __package__, sys.argv[1:], 'in', os.path.basename(sys.prefix))"


def write(site, files):
    for name, text in files.items():
        Path(site, name).parent.mkdir(parents=True, exist_ok=True)
        Path(site, name).write_text(text)


def files_of(argument):
    if argument.startswith("torch=="):
        version = argument.removeprefix("torch==")
        return {"torch/__init__.py": TORCH.format(version, None if version.endswith("+cpu") else "13.0")}
    if argument.startswith(("torch-npu", "triton")):
        return {"triton/__init__.py" if "triton" in argument else "torch_npu/__init__.py": ""}
    if argument.endswith("requirements.txt"):
        return {f"{tool}/__main__.py": TOOL for tool in ("pytest", "ruff", "mypy")}
    if argument == "--editable":
        files = {"mhc_res_ops/__main__.py": TOOL, "mhc_res_ops/backends.py": "def triton_problem(kind): pass"}
        return files if "FAKE_PIP_BUILDS_NOTHING" in os.environ else files | {"mhc_res_ops/_ascendc.py": ""}
    return {}


if __name__ == "__main__":
    call = " ".join(sys.argv[1:])
    with open(os.environ["FAKE_PIP_LOG"], "a") as log:
        print(Path(sys.prefix).name, call, file=log)
    source = "pytorch" if "--index-url" in call else "mirror"
    if "+cpu" in call and source != os.environ.get("FAKE_PIP_CPU_TORCH", "mirror"):
        sys.exit("ERROR: No matching distribution found for torch")
    for argument in sys.argv[1:]:
        write(sysconfig.get_path("purelib"), files_of(argument))
