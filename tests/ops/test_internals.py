"""Each private name of PyTorch in ops/internals.py still means what we take it to. An upgrade fails here first."""

import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mhc_res_ops.ops import internals
from support import ROOT


def test_no_other_file_outside_the_kernels_uses_one():
    package = ROOT / "python" / "mhc_res_ops"
    private = re.compile(r"\b(torch|forward_ad|module)(\.\w+)*\._[A-Za-z]|from torch[\w.]* import _")
    files = [path.relative_to(package) for path in package.rglob("*.py") if private.search(path.read_text())]
    assert [path.as_posix() for path in files if path.parts[0] != "kernels"] == ["ops/internals.py"]


def test_dispatch_modes():
    assert not internals.dispatch_modes()
    with FlopCounterMode(display=False):
        assert internals.dispatch_modes()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.jacfwd])
def test_in_transform_and_in_forward_mode(transform):
    def note(x):
        seen.append((internals.in_transform(), internals.in_forward_mode()))
        return x.sum()

    seen = []
    transform(note)(torch.ones(2))
    with forward_ad.dual_level():
        note(torch.ones(2))
    note(torch.ones(2))
    assert seen == [(True, transform is torch.func.jacfwd), (False, True), (False, False)]


def test_below_autograd():
    x = torch.ones(1, requires_grad=True)
    with internals.below_autograd():
        assert x.sin().grad_fn is None


def test_before_transforms():
    library = torch.library.Library("mhc_res_ops_test", "DEF")
    library.define("wrapped(Tensor x) -> bool")
    library.impl("wrapped", lambda x: False, "CompositeExplicitAutograd")
    library.impl("wrapped", lambda x: torch.func.debug_unwrap(x) is not x, internals.BEFORE_TRANSFORMS)

    def kept_if_wrapped(x):
        return x * torch.ops.mhc_res_ops_test.wrapped(x)

    x = torch.ones(1)
    assert (kept_if_wrapped(x), torch.vmap(kept_if_wrapped)(x)) == (0, 1)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_has_hooks(kind):
    module = torch.nn.Identity()
    own, everywhere = f"register_{kind}_hook", f"register_module_{kind}_hook"
    for register in getattr(module, own), getattr(torch.nn.modules.module, everywhere):
        with register(print):
            assert internals.has_hooks(module)
        assert not internals.has_hooks(module)


def test_change_count():
    x = torch.ones(2)
    alias = x.detach()
    before = internals.change_count(alias)
    x[:1].mul_(2)
    assert internals.change_count(alias) == before + 1


def test_saving_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert internals.saving_hooks()
    assert internals.saving_hooks() is None


def test_running_checkpoint_and_wrap_rerun():
    def noted(rerun):
        return lambda *arguments: events.append("wrapper") or rerun(*arguments)

    def function(x):
        running = internals.running_checkpoint()
        events.append("rerun" if running is None else "forward")
        if running is not None:
            internals.wrap_rerun(running, noted)
        return x.sin()

    events = []
    with torch.autograd.graph.save_on_cpu():
        assert internals.running_checkpoint() is None
    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert events == ["forward", "wrapper", "rerun"]
