"""`patch` on DeepSeek-V4 as the oldest transformers that it takes has it. tests/models/ has the newest."""

import copy

import torch
import transformers

from comparison import assert_matches
from mhc_res_ops import patch
from support import DEVICE
from tiny_models import VOCABULARY, deepseek_v4, shaken


def test_patched_matches_stock(backend):
    assert transformers.__version__.startswith("5.10.")
    stock, ids = shaken(deepseek_v4()).to(DEVICE), torch.randint(VOCABULARY, (1, 5), device=DEVICE)
    patched = patch(copy.deepcopy(stock))
    assert all("patched" in layer.extra_repr() for layer in patched.get_decoder().layers)
    assert_matches(patched, stock, lambda model: model(ids, use_cache=False).logits)
