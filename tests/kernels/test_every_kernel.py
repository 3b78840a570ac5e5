"""What holds for the values of every op. An op joins these tests through its entry."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mhc_res_ops.cli.compare import as_tuple, gradients, is_floating, random_grads
from mhc_res_ops.cli.entries import ENTRIES
from support import (
    DEVICE,
    assert_accurate,
    assert_close,
    assert_same_bits,
    each_dtype,
    forward_backward,
    on_device,
    sample,
)

pytestmark = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


def test_known_answer(entry, backend):
    arguments, index, answer = entry.known()
    torch.testing.assert_close(as_tuple(entry.function(*on_device(*arguments)))[index].cpu(), answer)


@pytest.mark.sizes
@each_dtype
def test_dtypes(entry, backend, dtype):
    arguments = entry.sample(9, dtype)
    assert_accurate(entry, arguments)
    outputs = as_tuple(entry.function(*on_device(*arguments)))
    assert [y.dtype for y in outputs] == [y.dtype for y in as_tuple(entry.reference(*arguments))]
    assert all(y.is_contiguous() for y in outputs)


@pytest.mark.exhaustive
@pytest.mark.sizes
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


@pytest.mark.exhaustive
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
