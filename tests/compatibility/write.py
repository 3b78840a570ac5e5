"""Writes what a user of a release may have stored, with the results that the release gives for it.

    TRITON_INTERPRET=1 PYTHONPATH=CHECKOUT/python:tests python -m compatibility.write CHECKOUT FOLDER

CHECKOUT holds the release. v0_1_0/ is from commit b9852e7. Add a folder for each release, and never rewrite one.
"""

import inspect
import json
import pickle
import re
import sys
from pathlib import Path

import torch
import transformers

import mhc_res_ops
from compatibility.programs import EveryOp, results
from tiny_models import deepseek_v4, glm5_next, shaken


def write_modules(folder):
    module, inputs = shaken(EveryOp()), (torch.randn(3, 2, 4), torch.tensor([4, 0, 2]))
    stored = {"state_dict": module.state_dict(), "inputs": inputs, "results": results(module, module(*inputs))}
    torch.save(stored, folder / "every_op.pt")
    torch.save({"connection": module.connection, "head": module.head}, folder / "modules.pt")
    tokens = {0: torch.export.Dim("tokens", max=1000)}
    # A program holds the backend's name. On the kernels, it also holds the shapes of what they keep for the backward.
    with mhc_res_ops.backend("triton"):
        on_kernels = torch.export.export(module, inputs)
    on_any = torch.export.export(module, inputs, dynamic_shapes=(tokens, tokens))
    for name, program in ("any_backend", on_any), ("kernels", on_kernels):
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names the writer's folders
        torch.export.save(program, folder / f"{name}.pt2")


def write_patched_models(folder):
    for family in deepseek_v4, glm5_next:
        model, ids = mhc_res_ops.patch(shaken(family(hidden_size=16, hc_mult=2))), torch.tensor([[3, 60, 17, 8]])
        found = results(model, model(ids, use_cache=False).logits)
        found["gradients"] = {name: grad for name, grad in found["gradients"].items() if "hc" in name}
        torch.save({"model": model, "ids": ids, "results": found}, folder / f"{family.__name__}.pt")


def write_interface(checkout, folder):
    functions = {name: getattr(mhc_res_ops, name) for name in mhc_res_ops.__all__ if name not in ("nn", "reference")}
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions))
    public = [*functions, *(f"reference.{name}" for name in functions if hasattr(mhc_res_ops.reference, name))]
    public += [f"nn.{name}{method}" for name in mhc_res_ops.nn.__all__ for method in ("", ".forward")]
    pages = {page: (checkout / page).read_text() for page in ("README.md", "docs/models.md", "docs/porting.md")}
    examples = [code for text in pages.values() for code in re.findall(r"```python\n(.*?)```", text, re.S)]
    interface = {
        "written_with": {"torch": torch.__version__.partition("+")[0], "transformers": transformers.__version__},
        "signatures": {name: signature(name) for name in public},
        # The others download a model, or need several processes.
        "examples": [code.splitlines() for code in examples if code.startswith("import torch\n")],
    }
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def signature(name):
    """The parameters of a public name, each as "kind name=default"."""
    found = mhc_res_ops
    for part in name.split("."):
        found = getattr(found, part)
    return [f"{p.kind.name} {p.replace(annotation=p.empty)}" for p in inspect.signature(found).parameters.values()]


if __name__ == "__main__":
    checkout, folder = map(Path, sys.argv[1:])
    assert Path(mhc_res_ops.__file__).is_relative_to(checkout.resolve()), "PYTHONPATH must lead to the release"
    torch.manual_seed(0)
    write_modules(folder)
    write_patched_models(folder)
    write_interface(checkout, folder)
