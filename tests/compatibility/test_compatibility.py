"""What users wrote with release 0.1.0 still opens and gives its results. compatibility/write.py made the files."""

import importlib.metadata
import json
import pickle

import pytest
import torch
from packaging.version import Version
from torch.export.passes import move_to_device_pass

import mhc_res_ops
from compatibility.programs import EveryOp, results
from compatibility.write import signature
from mhc_res_ops.cli.compare import relative_error
from support import DEVICE, ROOT

STORED = ROOT / "tests" / "compatibility" / "v0_1_0"
INTERFACE = json.loads((STORED / "interface.json").read_text())
REGISTERED = {
    "mhc_res",
    "hc_split_sinkhorn",
    "hc_pre",
    "hc_post",
    "hc_post_pre",
    "hc_head",
    "sinkhorn",
    "hash_topk",
    "svd",
}


def needs_the_writers(package):
    written = INTERFACE["written_with"][package]
    too_old = Version(importlib.metadata.version(package)) < Version(written)
    return pytest.mark.skipif(too_old, reason=f"{package} {written} wrote these files, in a format of its own")


def load(name):
    return torch.load(STORED / name, map_location=DEVICE, weights_only=False)


def assert_gives(found, expected):
    for y, stored in zip(found["outputs"], expected["outputs"], strict=True):
        assert y.dtype == stored.dtype
        assert relative_error(y, stored) < 1e-4
    for name, stored in expected["gradients"].items():
        assert relative_error(found["gradients"][name], stored) < 1e-3, name


def assert_is_every_op(module):
    stored = load("every_op.pt")
    assert_gives(results(module, module(*stored["inputs"])), stored["results"])


def test_state_dicts(backend):
    module = EveryOp().to(DEVICE)
    module.load_state_dict(load("every_op.pt")["state_dict"])
    assert_is_every_op(module)


def test_pickled_modules():
    module, pickled = EveryOp().to(DEVICE), load("modules.pt")
    module.load_state_dict(load("every_op.pt")["state_dict"])
    module.connection, module.head = pickled["connection"], pickled["head"]
    assert_is_every_op(module)


def test_pickled_functions():
    functions = pickle.loads((STORED / "functions.pickle").read_bytes())
    assert functions.keys() > REGISTERED
    for name, function in functions.items():
        assert function is getattr(mhc_res_ops, name)
        assert function.__module__ == "mhc_res_ops", "a new pickle must not name a file that may move"


@needs_the_writers("torch")
@pytest.mark.parametrize("name", ["any_backend", "kernels"])
def test_exported_programs(name):
    program = move_to_device_pass(torch.export.load(STORED / f"{name}.pt2"), DEVICE)
    held = {node.target._opname for node in program.graph.nodes if str(node.target).startswith("mhc_res_ops.")}
    assert held == REGISTERED
    module = program.module()
    assert_is_every_op(module)
    module.compile(fullgraph=True, backend="aot_eager")
    assert_is_every_op(module)


@needs_the_writers("transformers")
@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_pickled_patched_models(family):
    stored = load(f"{family}.pt")
    model = stored["model"]
    assert all("patched" in layer.extra_repr() for layer in model.get_decoder().layers)
    assert_gives(results(model, model(stored["ids"], use_cache=False).logits), stored["results"])


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_documented_calls_keep_their_parameters(name):
    """A later release may add parameters that have defaults."""
    then, now = INTERFACE["signatures"][name], signature(name)
    assert now[: len(then)] == then
    assert all("=" in parameter for parameter in now[len(then) :])


def test_the_manuals_examples_run():
    readme, own_model, recipes = namespaces = {}, {}, {}
    for lines, names in zip(INTERFACE["examples"], namespaces, strict=True):
        exec("\n".join(lines), names)
    assert [readme[name].shape for name in ("streams", "u", "s")] == [(128, 4, 512), (16, 12, 8), (16, 8)]
    assert own_model["out"].shape == (2, 10, 64)
    torch.testing.assert_close(recipes["comb_alone"](torch.zeros(3, 4, 4), 20), torch.full((3, 4, 4), 0.25))
