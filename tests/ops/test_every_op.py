"""How every op fits into PyTorch. An op joins these tests through its entry."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mhc_res_ops
from mhc_res_ops.cli.compare import as_tuple, gradients, random_grads
from mhc_res_ops.cli.entries import ENTRIES
from support import (
    DEVICE,
    assert_close,
    assert_same_bits,
    captured,
    forward_backward,
    on_device,
    sample,
)

pytestmark = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


def test_batched_gradients(entry, kernels):
    """A vectorised Jacobian hands the backward tensors without storage, which only the dispatcher can take apart."""
    arguments = sample(entry, 2)
    output = as_tuple(entry.function(*arguments))[0]
    grad = torch.randn_like(output)
    (one,) = torch.autograd.grad(output, arguments[0], grad, retain_graph=True)
    (both,) = torch.autograd.grad(output, arguments[0], torch.stack([grad, -grad]), is_grads_batched=True)
    assert_close(both, [one, -one])


@pytest.mark.exhaustive
def test_opcheck(entry, backend):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "mhc_res_ops":
                calls.append((op, args))
            return op(*args, **(kwargs or {}))

    calls = []
    with Calls():
        forward_backward(entry.function, sample(entry, 3))
    assert calls
    for op, args in calls:
        detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(op, detached if op.name().endswith("_backward") else on_device(*args))


@pytest.mark.exhaustive
def test_compiles_whole_with_one_graph_for_all_token_counts(entry, backend):
    torch.compiler.reset()
    compiler = "aot_eager" if backend == "reference" else "inductor"
    compiled = torch.compile(lambda *xs: entry.function(*xs), fullgraph=True, dynamic=True, backend=compiler)
    for tokens, stance in (11, "default"), (13, "fail_on_recompile"):
        arguments = sample(entry, tokens)
        with torch.compiler.set_stance(stance):
            assert_close(forward_backward(compiled, arguments), forward_backward(entry.function, arguments))


def test_outputs_can_be_changed_in_place(entry, backend):
    def doubled_in_place(*arguments):
        return [y.mul_(2) for y in as_tuple(entry.function(*arguments))]

    arguments = sample(entry)
    expected = forward_backward(lambda *xs: [2 * y for y in as_tuple(entry.function(*xs))], arguments)
    assert_same_bits(forward_backward(doubled_in_place, arguments), expected)


def test_autocast_changes_nothing(entry, backend):
    arguments = sample(entry)
    expected = forward_backward(entry.function, arguments)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same_bits(forward_backward(entry.function, arguments), expected)


def test_meta_tensors_give_shapes(entry):
    arguments = entry.sample(5, torch.float32)
    outputs = entry.function(*[x.to("meta") if isinstance(x, torch.Tensor) else x for x in arguments])
    assert [y.shape for y in as_tuple(outputs)] == [y.shape for y in as_tuple(entry.reference(*arguments))]


def test_bad_tensors_are_named(entry):
    arguments = entry.sample(5, torch.float32)
    names = entry.function.__code__.co_varnames
    for index, x in enumerate(arguments):
        if not isinstance(x, torch.Tensor):
            continue
        bad = [(x.double(), TypeError), (x.tolist(), TypeError), (x.to_sparse(), TypeError), (x.sum(), ValueError)]
        for value, error in bad + [(x.to("meta"), ValueError)] * (index > 0):
            # On another device than the others, either side may be named.
            name = r"\w+" if isinstance(value, torch.Tensor) and value.is_meta else names[index]
            with pytest.raises(error, match=rf"^{name} must .* got "):
                entry.function(*arguments[:index], value, *arguments[index + 1 :])


@pytest.mark.accelerator
def test_graph_capture_on_a_side_stream(entry, kernels):
    """Capture fails if a launch leaves the current stream or makes the host wait."""
    values, fresh = entry.sample(37, torch.float32), sample(entry, 37)
    grads = random_grads(as_tuple(entry.function(*fresh)))

    def step(arguments):
        outputs = as_tuple(entry.function(*arguments))
        return [*outputs, *gradients(outputs, arguments, grads)]

    expected = step(fresh)
    arguments = on_device(*values)
    graph, results = captured(lambda: step(arguments))
    with torch.no_grad():
        for x, new in zip(arguments, fresh, strict=True):
            if isinstance(x, torch.Tensor):
                x.copy_(new)
    graph.replay()
    assert_same_bits(results, expected)


@pytest.mark.accelerator
def test_compiled_into_graphs(entry, kernels):
    torch.compiler.reset()
    compiled = torch.compile(lambda *xs: entry.function(*xs), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # it warms up, records and replays
        arguments = sample(entry, 37)
        assert_close(forward_backward(compiled, arguments), forward_backward(entry.function, arguments))


@pytest.mark.accelerator
def test_runs_on_the_device_of_its_tensors(entry, kernels):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    arguments = entry.sample(5, torch.float32)
    second = [x.to(f"{DEVICE.type}:1") if isinstance(x, torch.Tensor) else x for x in arguments]
    assert_close(as_tuple(entry.function(*second)), as_tuple(entry.function(*on_device(*arguments))))


def test_backward_keeps_the_backend_of_its_forward(entry):
    arguments = sample(entry)
    for name in "reference", "triton":
        with mhc_res_ops.backend(name):
            expected = forward_backward(entry.function, arguments)
            outputs = as_tuple(entry.function(*arguments))
        assert_same_bits([*outputs, *gradients(outputs, arguments, random_grads(outputs))], expected)
