"""Every way to differentiate or batch an op gives the right value or a clear error, eager, compiled and exported."""

import contextlib
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import mhc_res_ops
from mhc_res_ops.cli.compare import as_tuple, gradients, is_floating, random_grads, relative_error
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.kernels.runtime import Launch
from op_tables import FEW_ITERATIONS, PER_TOKEN
from support import DEVICE, assert_same_bits, forward_backward, on_device

# Small sizes, for Triton's interpreter.
LAYER = {"n": 2, "width": 3}
SIZES = {"mhc_res": {"batch": 1, **LAYER}, "hc_split_sinkhorn": {"n": 2, "std": 1.0}, "sinkhorn": {"std": 1.0}}
SIZES = {name: LAYER for name in ENTRIES if name.startswith("hc_")} | SIZES | {"hash_topk": {"experts": 5, "k": 3}}


class Case(torch.nn.Module):
    """An op as a function from its tensors to one vector, with the reference beside it."""

    def __init__(self, name):
        super().__init__()
        self.entry, self.per_token = ENTRIES[name], PER_TOKEN.get(name, 1)
        self.tensors = self.sample()
        self.options = self.entry.sample(2, torch.float32, **SIZES.get(name, {}))[len(self.tensors) :]
        self.floating = tuple(i for i, x in enumerate(self.tensors) if is_floating(x))

    def sample(self):
        arguments = self.entry.sample(2, torch.float32, **SIZES.get(self.entry.name, {}))
        return tuple(x.to(DEVICE) for x in arguments if isinstance(x, torch.Tensor))

    def through(self, function, *tensors):
        outputs = as_tuple(function(*tensors, *self.options, **FEW_ITERATIONS.get(self.entry.name, {})))
        return torch.cat([y.flatten() for y in outputs if y.is_floating_point()])

    def forward(self, *tensors):
        return self.through(self.entry.function, *tensors)

    def exact(self, *tensors):
        return self.through(self.entry.reference, *tensors)

    def of_first(self, function):
        return lambda x: function(x, *self.tensors[1:])


QUICK = "mhc_res", "hc_post_pre", "svd"  # all ops share the code that these tests are about


@pytest.fixture(params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.exhaustive) for name in ENTRIES])
def case(request):
    return Case(request.param)


def loss(function):
    """A number whose derivatives of every order depend on the op."""

    def scalar(*tensors):
        y = function(*tensors)
        return (y + torch.arange(y.shape[0], device=y.device)).sin().sum()

    return scalar


def assert_close(actual, expected):
    for a, b in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert relative_error(a, b) < 3e-4


def batch_of(case, batched):
    """Two samples along dim 1 of the tensors at the indices `batched`, and `in_dims` for them."""
    pairs = enumerate(zip(case.tensors, case.sample(), strict=True))
    tensors = [torch.stack(pair, 1) if i in batched else pair[0] for i, pair in pairs]
    return tensors, tuple(1 if i in batched else None for i in range(len(tensors)))


def exported(case):
    return torch.export.export(case, case.tensors).module()


def test_grad_and_vjp(case, backend):
    expected = grad(loss(case.exact), case.floating)(*case.tensors)
    assert_close(grad(loss(case), case.floating)(*case.tensors), expected)
    value, pull_back = vjp(case.of_first(loss(case)), case.tensors[0])
    (found,) = pull_back(torch.ones_like(value))
    assert_close(found, expected[0])
    assert not found.requires_grad


def test_jacrev(case, backend):
    def jacobian(function, argnums):
        return jacrev(lambda *tensors: function(*tensors)[[0, -1]], argnums)(*case.tensors)

    for argnums in {(0,), case.floating}:
        assert_close(jacobian(case, argnums), jacobian(case.exact, argnums))


@pytest.mark.parametrize("which", ["first", "last", "all"])
def test_vmap_then_backward(case, backend, which):
    indices = range(len(case.tensors))
    tensors, in_dims = batch_of(case, {"first": indices[:1], "last": indices[-1:], "all": indices}[which])
    ours, exact = (forward_backward(vmap(f, in_dims), on_device(*tensors)) for f in (case, case.exact))
    assert_close(ours, exact)


def test_per_sample_gradients(case, backend):
    tensors, in_dims = batch_of(case, range(case.per_token))
    ours, exact = (vmap(grad(loss(f), case.floating), in_dims)(*tensors) for f in (case, case.exact))
    assert_close(ours, exact)


def test_nested_vmap_over_tokens_launches_no_more_than_one_call(case, kernels):
    def launches(function, tensors):
        with mock.patch.object(Launch, "run") as launch:
            function(*tensors)
        return launch.call_count

    tensors, in_dims = batch_of(case, range(case.per_token))
    tensors = [x if dim is None else x.unsqueeze(1) for x, dim in zip(tensors, in_dims, strict=True)]
    for function in case, grad(loss(case)):
        assert launches(vmap(vmap(function, in_dims), in_dims), tensors) == launches(function, case.tensors)


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def tangent_of_the_gradient(function, x):
    """Only the backward sees a tangent."""
    x = x.detach().requires_grad_()
    y = function(x)
    return dual_tangent(lambda weights: torch.autograd.grad(y, x, weights)[0], y.detach())


def gradient_penalty(function, x):
    """The loss is linear in the outputs, so the gradients that reach the op are constants."""
    x = x.detach().requires_grad_()
    y = function(x)
    (first,) = torch.autograd.grad(y, x, y.detach().cos(), create_graph=True)
    return torch.autograd.grad((first * x).sum(), x)[0]


BEYOND_THE_KERNELS = {
    "jvp": lambda f, x: jvp(f, (x,), (x.cos(),))[1],
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "forward_ad": dual_tangent,
    "forward_ad over backward": tangent_of_the_gradient,
    "functional.jvp": lambda f, x: functional.jvp(f, x, x.cos())[1],
    "functional.hvp": lambda f, x: functional.hvp(loss(f), x, x.cos())[1],
    "functional.hessian": lambda f, x: functional.hessian(loss(f), x, vectorize=True),
    "hessian": lambda f, x: hessian(loss(f))(x),
    "jacfwd twice": lambda f, x: jacfwd(jacfwd(loss(f)))(x),
    "grad twice": lambda f, x: grad(lambda x: grad(loss(f))(x).square().sum())(x),
    "gradient penalty": gradient_penalty,
}


def assert_right_or_refused(derivative, function, case, backend):
    x = case.tensors[0]
    if backend == "reference":
        assert_close(derivative(case.of_first(function), x), derivative(case.of_first(case.exact), x))
    else:
        with pytest.raises(RuntimeError, match="first derivatives in reverse mode only"):
            derivative(case.of_first(function), x)


@pytest.mark.parametrize("way", BEYOND_THE_KERNELS)
def test_other_derivatives_are_right_on_the_reference_and_refused_by_kernels(case, backend, way):
    assert_right_or_refused(BEYOND_THE_KERNELS[way], case, case, backend)


def test_exported_without_grad_and_then_differentiated(case, backend):
    program = exported(case)
    assert_close(*(forward_backward(f, on_device(*case.tensors)) for f in (program, case.exact)))
    tensors, in_dims = batch_of(case, range(case.per_token))
    assert_close(*(vmap(grad(loss(f)), in_dims)(*tensors) for f in (program, case.exact)))
    for way in "jvp", "forward_ad", "gradient penalty":
        assert_right_or_refused(BEYOND_THE_KERNELS[way], program, case, backend)


# The registration is the same for all ops. These have kept outputs, and parameters or none.
some_ops = pytest.mark.parametrize("case", ["hc_head", "svd"], indirect=True)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@some_ops
def test_compiled_per_sample_gradients(case, backend):
    tensors, in_dims = batch_of(case, range(case.per_token))
    ours, exact = (vmap(grad(loss(f), case.floating), in_dims) for f in (case, case.exact))
    assert_close(compiled(ours)(*tensors), exact(*tensors))


@some_ops
def test_grad_of_a_compiled_function(case, backend):
    torch.compiler.reset()
    function = torch.compile(loss(case), backend="aot_eager")
    assert_close(grad(function)(*case.tensors), grad(loss(case.exact))(*case.tensors))


@some_ops
@pytest.mark.parametrize("way", ["jvp", "forward_ad", "grad twice"])
def test_other_derivatives_inside_a_compiled_function(case, backend, way):
    def derivative(function, x):
        return compiled(lambda x: BEYOND_THE_KERNELS[way](function, x))(x)

    assert_right_or_refused(derivative, case, case, backend)


@pytest.mark.parametrize("case", ["hc_head"], indirect=True)
def test_an_exported_program_refuses_tangents_that_compiled_code_makes(case, backend):
    program = case.of_first(exported(case))
    with pytest.raises(RuntimeError, match="reverse mode only"):
        compiled(lambda x: dual_tangent(program, x))(case.tensors[0])
    with contextlib.suppress(RuntimeError):  # a compilation that fails may leave PyTorch in forward mode
        torch._C._exit_dual_level(0)


@pytest.mark.parametrize("case", ["hc_head"], indirect=True)
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("way", ["jvp", "forward_ad", "functional.hvp"])
@torch.compiler.config.patch(force_disable_caches=True)  # they do not tell forward mode from any other
@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
def test_other_derivatives_around_a_compiled_function(case, backend, compiler, way):
    """PyTorch refuses some of these by itself."""
    torch.compiler.reset()
    derivative, x = BEYOND_THE_KERNELS[way], case.tensors[0]
    function = torch.compile(lambda x: case.entry.function(x, *case.tensors[1:]), backend=compiler)
    expected = derivative(case.of_first(case.exact), x)
    try:
        found = derivative(lambda x: function(x).flatten(), x)
    except RuntimeError as error:
        found = error
    if isinstance(found, RuntimeError):
        assert re.search("reverse mode only|double backward|forward.mode AD|jvp", str(found))
    else:
        assert_close(found, expected)


def test_forward_and_backward_under_hooks_for_saved_tensors(case, backend):
    expected = forward_backward(case, on_device(*case.tensors))
    with torch.autograd.graph.save_on_cpu():
        assert_same_bits(forward_backward(case, on_device(*case.tensors)), expected)


def test_one_tensor_as_two_arguments(backend):
    def twice(function, h):
        return function(h[:, None], h)

    h = torch.randn(3, 3)
    ours, exact = (functools.partial(twice, f) for f in (mhc_res_ops.mhc_res, mhc_res_ops.reference.mhc_res))
    assert_close(forward_backward(ours, on_device(h)), forward_backward(exact, on_device(h)))


OTHER_BACKEND = "triton" if DEVICE.type == "cpu" else "reference"  # than the device would get


def checkpointed(function, **options):
    return lambda *tensors: checkpoint(function, *tensors, use_reentrant=False, **options)


@some_ops
@pytest.mark.parametrize("where", ["after the block", "in another thread"])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_checkpoint_reruns_on_the_backend_of_its_forward(case, where, wrap):
    function, tensors = wrap(loss(case)), on_device(*case.tensors)
    with contextlib.ExitStack() as block:
        block.enter_context(mhc_res_ops.backend(OTHER_BACKEND))
        _, *expected = forward_backward(function, tensors)
        outputs = [checkpointed(function)(*tensors)]
        backward = functools.partial(gradients, outputs, tensors, random_grads(outputs))
        if where == "after the block":
            block.close()
            found = backward()
        else:
            found = block.enter_context(ThreadPoolExecutor(1)).submit(backward).result()
    assert_same_bits(found, expected)


@some_ops
def test_a_block_inside_a_checkpoint_leaves_the_rest_of_it_alone(case):
    def mixed(*tensors):
        with mhc_res_ops.backend(OTHER_BACKEND):
            inside = case(*tensors)
        return inside * case(*tensors)

    assert_same_bits(*(forward_backward(f, on_device(*case.tensors)) for f in (checkpointed(mixed), mixed)))


@some_ops
def test_kernels_refuse_what_a_rerun_on_the_reference_kept(case):
    names = iter(["triton", "reference"])

    def fickle(*tensors):
        with mhc_res_ops.backend(next(names)):
            return case(*tensors)

    with pytest.raises(RuntimeError, match="again on another backend"):
        forward_backward(checkpointed(fickle, determinism_check="none"), on_device(*case.tensors))
