"""`patch` on NeMo Automodel's DeepSeek-V4.1."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.deepseek_v41.attention import DeepseekV41AttentionState
from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM

from comparison import assert_matches
from mhc_res_ops import patch
from mhc_res_ops.integrations import nemo
from support import DEVICE
from tiny_models import SHARED, shaken

IDS = torch.tensor([[5, 60, 31, 5], [7, 1, 9, 0]], device=DEVICE)
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]], device=DEVICE)


@pytest.fixture
def stock():
    text = {"head_dim": 32, "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 8, "compress_ratios": [0, 0]}
    text |= {
        name: []
        for name in ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids", "engram_num_embeddings")
    }
    text |= {"dtype": "float32", "candidate_source_layer_id": -1}
    config = DeepseekV41Config(text_config=SHARED | text, vision_config={"num_hidden_layers": 0})
    backend = BackendConfig(attn="sdpa", linear="torch", rms_norm="torch_fp32", experts="torch", dispatcher="torch")
    model = DeepseekV41ForCausalLM(config, backend=backend)
    model.initialize_weights(torch.device("cpu"), torch.float32)
    with torch.compiler.set_stance("force_eager"):  # its experts would take long to compile
        yield shaken(model).to(DEVICE)


def logits(model):
    return model(IDS, attention_mask=MASK).logits


def test_patched_matches_stock(stock, backend):
    with mock.patch.object(nemo, "hc_shifted_post_pre", wraps=nemo.hc_shifted_post_pre) as fused:
        assert_matches(patch(copy.deepcopy(stock)), stock, logits)
    assert ["norm_weight" in call.kwargs for call in fused.call_args_list] == [True, True]


@pytest.mark.parametrize("name", ["attn_hc", "ffn_hc", "ffn_norm"])
def test_hooks_see_what_they_see_in_stock(stock, name):
    patched, seen = patch(copy.deepcopy(stock)), []
    for model in patched, stock:
        model.model.layers["1"].get_submodule(name).register_forward_hook(lambda _, *call: seen.append(call))
    assert_matches(patched, stock, logits)
    torch.testing.assert_close(*seen, rtol=0, atol=1e-4)


class Engram(torch.nn.Module):
    """In the place of the model's, which needs its tokenizer. It shows which tokens it was told to leave out."""

    def forward(self, x, ids, token_mask):
        return x + (ids * token_mask)[..., None, None]


@pytest.mark.parametrize("masks", [["attention_mask"], ["image_mask"], ["attention_mask", "image_mask"]], ids=str)
def test_a_block_with_an_engram_and_image_tokens(stock, masks):
    def run(block):
        x, pre = torch.randn(2, 4, 4, 32, device=DEVICE), torch.rand(2, 4, 4, device=DEVICE)
        given = {name: {"attention_mask": MASK, "image_mask": IDS == 5}[name] for name in masks}
        places = torch.arange(4, device=DEVICE).expand(2, -1)
        x, pre, _ = block(x, pre, DeepseekV41AttentionState(), position_ids=places, engram_hash_ids=IDS / 60, **given)
        return x * pre[..., None]

    block = stock.model.layers["0"]
    block.engram = Engram()
    assert_matches(patch(copy.deepcopy(block)), block, run)


def test_autocast_gives_the_stock_dtypes(stock):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, expected = (
            model.model(IDS, output_hidden_states=True)[1] for model in (patch(copy.deepcopy(stock)), stock)
        )
    assert [x.dtype for x in ours] == [x.dtype for x in expected]


def test_a_patched_block_survives_pickling(stock):
    block = patch(stock).model.layers["0"]
    again = pickle.loads(pickle.dumps(block))
    assert (type(again), type(again.ffn_hc)) == (nemo.DeepseekV41Block, nemo.DeepseekV41HyperConnection)
