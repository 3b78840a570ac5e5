"""`patch` and the overrides on torchtitan's own debug model of DeepSeek-V4."""

import copy
import pickle

import pytest
import torch
from torchtitan.config import OverrideConfig, apply_overrides
from torchtitan.models.deepseek_v4 import flavors

from comparison import assert_matches
from mhc_res_ops import patch
from mhc_res_ops.integrations.torchtitan import HcHead, HcPost, HcPre
from support import DEVICE

TOKENS = torch.tensor([5, 700, 31, 5, 1999], device=DEVICE)
OVERRIDES = [f"mhc_res_ops.integrations.torchtitan.{name}" for name in ("pre", "post", "head")]


def config():
    """One layer, with no eps or iteration count at its default."""
    whole = flavors.build_model_config("debugmodel", parallelism=flavors.ParallelismConfig(), seq_len=16)
    del whole.layers[1:]
    for each in whole.layers[0].hc_attn_pre, whole.layers[0].hc_ffn_pre:
        each.sinkhorn_iters, each.eps, each.norm_eps = 3, 3e-3, 2e-2
    whole.hc_head.eps, whole.hc_head.norm_eps = 3e-3, 2e-2
    return whole


class InnerAttention(torch.nn.Module):
    """In the place of the model's, which is a kernel from another package. The projections around it stay."""

    def forward(self, queries, keys, *_, **__):
        return torch.einsum("thd,sd->ths", queries, keys).softmax(-1) @ keys


def built(config):
    torch.manual_seed(0)
    model = config.build()
    model.init_states()
    model.layers["0"].attention.inner_attention = InnerAttention()
    for name, parameter in model.named_parameters():
        if name.endswith(("hc_base", "hc_scale")):  # or comb would be nearly uniform, and hide a transposed one
            torch.nn.init.normal_(parameter)
    return model.to(DEVICE)


def logits(model):
    return model(TOKENS, torch.arange(len(TOKENS), device=DEVICE), attention_metadata={})


def ours_in(model):
    return [type(module) for module in model.modules() if isinstance(module, HcPre | HcPost | HcHead)]


def test_patched_matches_stock(backend):
    stock = built(config())
    patched = patch(copy.deepcopy(stock))
    assert ours_in(patched) == [HcPre, HcPre, HcPost, HcHead]
    assert_matches(patched, stock, logits)


def test_overridden_matches_stock():
    apply_overrides(OverrideConfig(imports=OVERRIDES), overridden := config())
    model = built(overridden)
    assert ours_in(model) == [HcPre, HcPre, HcPost, HcHead]
    assert_matches(model, built(config()), logits)


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_post_gives_the_dtype_of_the_sublayer(dtypes):
    stock = config().layers[0].hc_post.build()
    f, x = torch.randn(3, 8).to(dtypes[0]), torch.randn(3, 4, 8).to(dtypes[1])
    arguments = f, x, torch.rand(3, 4), torch.rand(3, 4, 4)
    torch.testing.assert_close(patch(copy.deepcopy(stock))(*arguments), stock(*arguments))


def test_a_patched_module_survives_pickling():
    module = patch(built(config()).hc_head)
    x = torch.randn(3, 4, 256, device=DEVICE)
    assert type(again := pickle.loads(pickle.dumps(module))) is HcHead
    assert torch.equal(again(x), module(x))


def test_float64_is_refused_and_changes_nothing():
    model = built(config())
    model.hc_head.double()
    with pytest.raises(TypeError, match="cannot patch hc_head: hc_fn must have dtype"):
        patch(model)
    assert ours_in(model) == []
