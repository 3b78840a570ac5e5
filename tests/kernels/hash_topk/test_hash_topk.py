import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc_res_ops import check_routing_table, hash_topk, reference
from mhc_res_ops.cli.entries import ENTRIES
from support import DEVICE, DTYPES, assert_accurate, assert_same_bits, forward_backward, need_memory, on_device

ENTRY = ENTRIES["hash_topk"]
INTEGERS = [torch.int32, torch.int64]


def test_reference_follows_the_formula():
    logits, tokens, table, shared, scaling = ENTRY.sample(5, torch.float64)
    weights, ids = reference.hash_topk(logits, tokens, table, shared, scaling)
    scores = logits.gather(1, table[tokens].long()).exp().log1p().sqrt()
    torch.testing.assert_close(weights[:, :6], scores / scores.sum(1, keepdim=True))
    assert_same_bits(ids[:, :6], table[tokens])
    assert (weights[:, 6] == 1 / 1.5).all()
    assert (ids[:, 6] == 256).all()


@pytest.mark.parametrize("std", [1, 4, 10, 30])
@pytest.mark.parametrize("mean", [0, -120, 1000])
def test_exact_at_any_logit_spread(backend, std, mean):
    logits, *rest = ENTRY.sample(50, torch.float32, std=std)
    assert_accurate(ENTRY, (logits + mean, *rest))


@pytest.mark.parametrize("logit", [-200, -3e38, 0, 3e38])
def test_equal_logits_get_equal_weights(backend, logit):
    arguments = on_device(torch.full((3, 8), float(logit)), torch.zeros(3, dtype=torch.int64), torch.arange(6)[None])
    weights, _, grad = forward_backward(hash_topk, arguments)
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 6))
    assert grad.isfinite().all()


def test_each_weight_is_exact_however_small(backend):
    logits = torch.tensor([[5.0, 0, -0.5, -15, -40, -150]])
    arguments = torch.tensor([0]), torch.arange(6)[None]
    expected = reference.hash_topk(logits.double(), *arguments)[0].float()
    torch.testing.assert_close(hash_topk(*on_device(logits, *arguments))[0].cpu(), expected, rtol=2e-5, atol=0)


@pytest.mark.sizes
@settings(max_examples=15)
@given(
    experts=st.sampled_from([2, 7, 256, 384, 1001]),
    k=st.sampled_from([2, 3, 6, 8, 33, 60]),
    shared=st.integers(0, 4),
    dtype=st.sampled_from(DTYPES),
    id_dtype=st.sampled_from(INTEGERS),
    table_dtype=st.sampled_from(INTEGERS),
)
def test_any_shape(kernels, experts, k, shared, dtype, id_dtype, table_dtype):
    """With few experts, table rows repeat them."""
    torch.manual_seed(0)
    logits, tokens, table, *_ = ENTRY.sample(19, dtype, experts, k)
    assert_accurate(ENTRY, (logits, tokens.to(id_dtype), table.to(table_dtype), shared, 2.5))


def test_one_expert_takes_all(backend):
    weights, ids, grad = forward_backward(hash_topk, on_device(*ENTRY.sample(5, torch.float32, 1, 1)[:3]))
    torch.testing.assert_close((weights, grad), (torch.ones_like(weights), torch.zeros_like(grad)))
    assert not ids.any()


@pytest.mark.parametrize("bad_entry", [256, -1, 2**31 - 1, 2**32 + 3, -(2**32) + 3])
def test_ids_and_entries_out_of_range(backend, bad_entry):
    table = torch.randint(256, (8, 6))
    table[3] = torch.tensor([0, 255, bad_entry, 1, 2, 3])
    table = table.int() if abs(bad_entry) < 2**31 else table
    tokens = torch.tensor([0, 7, 8, 2**31, 2**32 + 1, 3, -1, -(2**32) + 1])
    logits = torch.randn(8, 256)
    weights, ids, grad = (x.cpu() for x in forward_backward(hash_topk, on_device(logits, tokens, table, 1, 2.0)))
    torch.testing.assert_close(weights[:2], reference.hash_topk(logits[:2], tokens[:2], table, 1, 2.0)[0])
    assert weights[2:6, :6].isnan().all()
    assert (weights[:6, 6] == 0.5).all()
    assert not weights[6:].any()
    assert not grad[2:].any()
    assert ((ids[:, :6] >= 0) & (ids[:, :6] < 256)).all()
    assert_same_bits(ids, reference.hash_topk(logits, tokens, table, 1, 2.0)[1])


def test_padding_ignores_its_logits(backend):
    arguments = on_device(torch.full((2, 8), torch.nan), torch.tensor([-1, -100]), torch.arange(6)[None])
    weights, _, grad = forward_backward(hash_topk, arguments)
    assert not weights.any()
    assert not grad.any()


def test_check_routing_table():
    table = torch.tensor([[0, 255], [256, -1]], device=DEVICE)
    check_routing_table(table[:1], 256)
    with pytest.raises(ValueError, match=r"from 0 to 255, got 256 at \[1, 0\] \(2 of 4"):
        check_routing_table(table, 256)
    with pytest.raises(ValueError, match=r"got -1 at \[1, 1\]"):
        check_routing_table(table, 257)
    with pytest.raises(TypeError, match="tid2eid must have dtype"):
        check_routing_table(table.float(), 256)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": torch.zeros(3, dtype=torch.int64)}, r"input_ids must have shape \[2\], got \[3\]"),
        ({"tid2eid": torch.zeros(4, 65, dtype=torch.int64)}, "K from 1 to 64"),
        ({"tid2eid": torch.zeros(0, 6, dtype=torch.int64)}, "V from 1"),
        ({"router_logits": torch.zeros(2, 0)}, "E from 1"),
        ({"num_fused_shared_experts": 59}, "num_fused_shared_experts must be from 0 to 58, got 59"),
        ({"routed_scaling_factor": 0.0}, "routed_scaling_factor must be finite and at least"),
        ({"scoring_func": "softmax"}, "scoring_func must be one of"),
    ],
)
def test_bad_arguments(change, message):
    logits, tokens, table, *_ = ENTRY.sample(2, torch.float32)
    with pytest.raises(ValueError, match=message):
        hash_topk(**{"router_logits": logits, "input_ids": tokens, "tid2eid": table, **change})


@pytest.mark.accelerator
def test_more_than_2_31_elements(kernels):
    need_memory(20)
    with DEVICE:
        tokens, table = torch.randint(1000, (2**23 + 33,)), torch.randint(256, (1000, 6))
        logits = torch.randn(len(tokens), 256, dtype=torch.bfloat16).requires_grad_()
    results = []
    for x, ids in (logits, tokens), on_device(logits[-40:].clone(), tokens[-40:].clone()):
        weights = hash_topk(x, ids, table)[0]
        results.append([y[-40:].clone() for y in (weights, *torch.autograd.grad(weights, x, weights))])
    assert_same_bits(*results)
