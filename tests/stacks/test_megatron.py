"""`patch` on a block of Megatron-Core's layers with hyper-connections."""

import contextlib
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import HyperConnectionTransformerLayer, TransformerConfig, hyper_connection
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlock

from comparison import assert_matches
from mhc_res_ops import patch
from mhc_res_ops.integrations import megatron
from support import DEVICE, ROOT, python

WIDTH = 16


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    """Megatron takes a GPU for granted: it asks for its random state, and marks ranges for its profiler."""
    without_gpu = {
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.nvtx.range": lambda _: contextlib.nullcontext(),
        "megatron.core.tensor_parallel.random._get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
        "megatron.core.tensor_parallel.random._set_cuda_rng_state": lambda *_, **__: None,
        "torch.cuda.get_rng_state": lambda *_: torch.get_rng_state(),
    }
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with contextlib.ExitStack() as stack:
        for name, stand_in in without_gpu.items() if DEVICE.type == "cpu" else ():
            stack.enter_context(mock.patch(name, stand_in))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # the stock steps would take long to compile
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def block(**changes):
    options = {"hidden_dropout": 0.0, "mhc_sinkhorn_iterations": 3, "layernorm_epsilon": 2e-6} | changes
    config = TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        num_attention_heads=2,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        enable_mhc_connections=True,
        **options,
    )
    spec = get_gpt_layer_local_spec()
    spec.module, stock = HyperConnectionTransformerLayer, hyper_connection.HyperConnectionModule
    spec.submodules.self_attention_hyper_connection = spec.submodules.mlp_hyper_connection = stock
    assert spec.submodules.cross_attention_hyper_connection is IdentityOp
    torch.manual_seed(0)
    model = TransformerBlock(config, spec, pre_process=False)
    for name, parameter in model.named_parameters():
        if "alpha" in name or name.endswith("bias"):  # or comb would be nearly uniform, and hide a transposed one
            torch.nn.init.normal_(parameter, std=1.0 if "hyper" in name else 0.002)
    return model.to(DEVICE)


def output(model):
    """The streams differ, or comb would have no gradient, and are so small that the place of their eps matters."""
    x = 0.002 * torch.randn(3, 1, 4 * WIDTH, generator=torch.Generator().manual_seed(0))
    model.set_input_tensor(x.to(DEVICE).requires_grad_())
    return model(None, attention_mask=torch.ones(1, 1, 3, 3, device=DEVICE).triu(1).bool())


CHANGES = {
    "eps outside the root": {},
    "eps inside": {"mhc_norm_eps_inside_sqrt": True},
    "no bias": {"add_bias_linear": False},
    "dropout": {"hidden_dropout": 0.3},
    "mhc recomputed": {"recompute_granularity": "selective", "recompute_modules": ["mhc"]},
    "all recomputed": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


@pytest.mark.parametrize("changes", CHANGES.values(), ids=CHANGES)
def test_patched_matches_stock(kernels, changes):
    with mock.patch.object(megatron, "hc_post", wraps=megatron.hc_post) as writes:
        assert_matches(patched := patch(block(**changes)), block(**changes), output)
    assert sum(isinstance(module, megatron.HyperConnectionModule) for module in patched.modules()) == 4
    assert writes.called == ("hidden_dropout" not in changes)


def connections():
    stock = block().layers[0].mlp_hyper_connection
    return patch(block()).layers[0].mlp_hyper_connection, stock


def test_the_residual_that_hybrid_models_ask_for(backend):
    def run(module):
        x = torch.randn(3, 2, 4 * WIDTH, device=DEVICE, requires_grad=True)
        y, comb, post, residual = module(x, return_residual=True)
        out = module.fused_h_res_h_post_bda(comb, residual, post, (y.tanh(), None), 0.0, True, False)
        return out + torch.autograd.grad(out.square().sum(), x, retain_graph=True)[0]

    assert_matches(*connections(), run)


def test_sequence_parallelism(tmp_path):
    done = python(ROOT / "tests" / "stacks" / "sequence_parallel.py", tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr


def test_two_different_epsilons_are_refused():
    model = block()
    model.layers[1].mlp_hyper_connection.compute_h_eps = 0.1
    with pytest.raises(ValueError, match=r"layers\.1\.mlp_hyper_connection: compute_h_eps must be"):
        patch(model)
