"""What holds for every op. An op joins these tests through its entry."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mhc_res_ops
from mhc_res_ops.cli.compare import as_tuple, gradients, is_floating, random_grads, relative_error
from mhc_res_ops.cli.entries import ENTRIES
from support import DEVICE, assert_accurate, assert_same_bits, captured, each_dtype, forward_backward, on_device

pytestmark = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


def sample(entry, tokens=5, dtype=torch.float32):
    return on_device(*entry.sample(tokens, dtype))


def assert_close(actual, expected):
    """Equal but for the order of float32 sums."""
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert max(relative_error(a, b) for a, b in zip(actual, expected, strict=True)) < 5e-6


def test_known_answer(entry, backend):
    arguments, index, answer = entry.known()
    torch.testing.assert_close(as_tuple(entry.function(*on_device(*arguments)))[index].cpu(), answer)


@each_dtype
def test_dtypes(entry, backend, dtype):
    arguments = entry.sample(9, dtype)
    assert_accurate(entry, arguments)
    outputs = as_tuple(entry.function(*on_device(*arguments)))
    assert [y.dtype for y in outputs] == [y.dtype for y in as_tuple(entry.reference(*arguments))]
    assert all(y.is_contiguous() for y in outputs)


@pytest.mark.parametrize("tokens", [1, 3, 37, 127, 129])
def test_ragged_token_counts(entry, kernels, tokens):
    assert_accurate(entry, entry.sample(tokens, torch.float32))


def test_zero_tokens(entry, backend):
    arguments = sample(entry, 0)
    outputs = as_tuple(entry.function(*arguments))
    assert [y.shape for y in outputs] == [y.shape for y in as_tuple(entry.reference(*arguments))]
    assert not any(y.numel() for y in outputs)
    zeros = [torch.zeros_like(x) for x in arguments if is_floating(x)]
    assert_same_bits(gradients(outputs, arguments, random_grads(outputs)), zeros)


def test_same_bits_every_run(entry, kernels):
    tokens, runs = (130, 2) if DEVICE.type == "cpu" else (4097, 10)
    arguments = sample(entry, tokens)
    first = forward_backward(entry.function, arguments)
    for _ in range(runs - 1):
        assert_same_bits(forward_backward(entry.function, arguments), first)


def inside_poison(x, step):
    """An equal view at an odd offset, with a gap after each row and `step` between neighbours. NaN lies around it."""
    poison = torch.nan if x.is_floating_point() else -(2**30)
    buffer = x.new_full([size + 2 for size in x.shape[:-1]] + [step * x.shape[-1] + 3], poison)
    view = buffer[(*[slice(1, -1)] * (x.dim() - 1), slice(1, 1 + step * x.shape[-1], step))]
    return view.copy_(x)


def reversed_strides(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


@pytest.mark.parametrize(
    "view",
    [lambda x: inside_poison(x, 1), lambda x: inside_poison(x, 2), reversed_strides],
    ids=["sliced", "stepped", "transposed"],
)
def test_views_match_contiguous_input_and_stay_unchanged(entry, backend, view):
    clean = sample(entry)
    views = on_device(*[view(x.detach()) if isinstance(x, torch.Tensor) else x for x in clean])
    assert_close(forward_backward(entry.function, views, view), forward_backward(entry.function, clean))
    assert_same_bits(views, clean)


def test_stride_zero_gradients(entry, backend):
    arguments = sample(entry)

    def broadcast(grad):
        return grad[:1].expand_as(grad)

    expected = forward_backward(entry.function, arguments, lambda grad: broadcast(grad).contiguous())
    assert_close(forward_backward(entry.function, arguments, broadcast), expected)


def test_each_input_alone_gets_its_gradient(entry, backend):
    arguments = sample(entry)
    outputs = as_tuple(entry.function(*arguments))
    expected = gradients(outputs, arguments, random_grads(outputs))
    for leaf, gradient in zip(filter(is_floating, arguments), expected, strict=True):
        alone = [x.detach() if is_floating(x) and x is not leaf else x for x in arguments]
        assert_close(forward_backward(entry.function, alone)[-1:], [gradient])


def test_each_output_alone_passes_its_gradient(entry, backend):
    arguments = sample(entry)
    outputs = [y for y in as_tuple(entry.function(*arguments)) if y.is_floating_point()]
    for index, grad in enumerate(random_grads(outputs)):
        padded = [grad if i == index else torch.zeros_like(y) for i, y in enumerate(outputs)]
        expected = gradients(as_tuple(entry.function(*arguments)), arguments, padded)
        assert_close(gradients([as_tuple(entry.function(*arguments))[index]], arguments, [grad]), expected)


def test_batched_gradients(entry, kernels):
    """A vectorised Jacobian hands the backward tensors without storage, which only the dispatcher can take apart."""
    arguments = sample(entry, 2)
    output = as_tuple(entry.function(*arguments))[0]
    grad = torch.randn_like(output)
    (one,) = torch.autograd.grad(output, arguments[0], grad, retain_graph=True)
    (both,) = torch.autograd.grad(output, arguments[0], torch.stack([grad, -grad]), is_grads_batched=True)
    assert_close(both, [one, -one])


def test_nothing_is_written_outside_the_results(entry, kernels):
    class Fenced(TorchDispatchMode):
        """Puts a margin around every buffer that our ops allocate."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "mhc_res_ops":
                with self:
                    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
            result = op(*args, **(kwargs or {}))
            if "empty" not in op.name():
                return result
            buffer = result.new_full((result.numel() + 2048,), 77)
            buffers.append(buffer)
            return buffer[1024:-1024].view(result.shape)

    buffers = []
    arguments = sample(entry, 37)
    with Fenced():
        forward_backward(entry.function, arguments)
    assert buffers
    assert all((buffer[:1024] == 77).all() and (buffer[-1024:] == 77).all() for buffer in buffers)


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
