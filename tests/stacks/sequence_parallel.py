"""Two ranks each take half of a sequence through a patched hyper-connection. Run as: sequence_parallel.py STORE_FILE"""

import copy
import datetime
import sys
from types import SimpleNamespace

import conftest  # noqa: F401  (lets Megatron-Core import)

# isort: split
import torch
import torch.distributed as dist
from megatron.core.distributed.finalize_model_grads import _allreduce_non_tensor_model_parallel_grads
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.hyper_connection import HyperConnectionModule

from comparison import assert_same_results
from mhc_res_ops import patch


def results(module, x, grad):
    y, comb, post = module(x)
    out = module.fused_h_res_h_post_bda(comb, x, post, (y.tanh(), None), 0.0, True, False)
    out.backward(grad)
    return out, {name: parameter.grad for name, parameter in module.named_parameters()}


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), world_size=2, rank=rank)
    torch.compiler.set_stance("force_eager")
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        enable_mhc_connections=True,
        tensor_model_parallel_size=2,
        sequence_parallel=True,
    )
    ours, stock = HyperConnectionModule(config, 1), HyperConnectionModule(config, 1)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    stock.load_state_dict(copy.deepcopy(ours.state_dict()))
    x, grad = torch.randn(2, 6, 1, 64)
    out, grads = results(patch(ours), x.chunk(2)[rank], grad.chunk(2)[rank])
    ours.ddp_config = SimpleNamespace(use_megatron_fsdp=False)  # its DDP wrapper has this, and needs a GPU
    _allreduce_non_tensor_model_parallel_grads([ours], config, dist.group.WORLD)
    whole, expected = results(stock, x, grad)
    assert_same_results((out, grads), (whole.chunk(2)[rank], expected))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.cuda.nvtx.range = torch.profiler.record_function  # there may be no GPU to mark ranges for
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=2, start_method="fork")
