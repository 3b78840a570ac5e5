"""`patch` on transformers models."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode

from comparison import assert_same_results
from mhc_res_ops import patch
from mhc_res_ops.cli.compare import relative_error
from support import DEVICE, assert_same_bits, python
from tiny_models import VOCABULARY, deepseek_v4, glm5_next, hy_v4, hy_v4_vl, shaken

IDS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
HY4_CALLS = [*["hc_pre", "hc_post_pre", "hc_post"] * 2, "hc_head"]
PLAIN_CALLS = {
    deepseek_v4: ["hc_pre", "hc_post_pre", "hash_topk", "hc_post", "hc_pre", "hc_post_pre", "hc_post", "hc_head"],
    glm5_next: ["hc_pre", "hc_post_pre", "hc_post"] * 2,
    **dict.fromkeys([hy_v4, hy_v4_vl], HY4_CALLS),
}


@functools.cache
def template(family):
    torch.manual_seed(0)
    return shaken(family()).to(DEVICE)


@pytest.fixture(
    params=[deepseek_v4, glm5_next, hy_v4, pytest.param(hy_v4_vl, marks=pytest.mark.exhaustive)],
    ids=lambda family: family.__name__,
)
def family(request):
    if request.param in (hy_v4, hy_v4_vl) and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("needs transformers 5.27")
    return request.param


@pytest.fixture
def stock(family):
    return copy.deepcopy(template(family))


@pytest.fixture
def patched(family):
    return patch(copy.deepcopy(template(family)))


@pytest.fixture
def deepseek():
    return copy.deepcopy(template(deepseek_v4))


class Calls(TorchDispatchMode):
    """Notes which of our ops run, and how many of them normalise their result."""

    def __init__(self):
        super().__init__()
        self.names, self.norms = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "mhc_res_ops":
            self.names.append(function._opname)
            named = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False))
            self.norms += named.get("norm_weight") is not None
        return function(*args, **kwargs or {})


def calls(model):
    with torch.no_grad(), Calls() as seen:
        model(IDS)
    return seen


def layers(model):
    return model.get_decoder().layers


def affordable(backend):
    """Fewer tokens for Triton's interpreter."""
    return IDS[:1, :4] if backend == "triton" and DEVICE.type == "cpu" else IDS


def step(model, ids=IDS):
    """The logits, and the gradient of each parameter that has one."""
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    return output.logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(patched, stock, ids=IDS):
    assert_same_results(step(patched, ids), step(stock, ids))


def assert_same_logits(patched, stock):
    torch.testing.assert_close(patched(IDS).logits, stock(IDS).logits, rtol=0, atol=1e-4)


def test_logits_and_gradients_match_stock(patched, stock, backend):
    assert_same_step(patched, stock, affordable(backend))


def test_greedy_tokens_with_a_cache_match_stock(patched, stock, backend):
    ids = affordable(backend)[:, 2:]
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    options = {"attention_mask": mask, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, expected = (model.eval().generate(ids, do_sample=False, **options) for model in (patched, stock))
    assert_same_bits(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.logits, expected.logits, rtol=0, atol=1e-4)


def test_only_that_instance_runs_the_fused_ops_and_twice_is_once(family, patched, stock):
    classes = [type(module) for module in patched.modules()]
    assert patch(patched) is patched
    assert [type(module) for module in patched.modules()] == classes
    assert [cls.__name__ for cls in classes] == [type(module).__name__ for module in stock.modules()]
    seen = calls(patched)
    assert (seen.names, seen.norms) == (PLAIN_CALLS[family], 4)
    assert calls(stock).names == []


def test_hidden_states_and_router_logits(patched, stock):
    ours, expected = (model(IDS, output_hidden_states=True, output_router_logits=True) for model in (patched, stock))
    assert (len(ours.hidden_states), len(ours.router_logits)) == (3, 1)
    for name in "hidden_states", "router_logits", "aux_loss":  # Hy4 has no aux_loss
        torch.testing.assert_close(getattr(ours, name), getattr(expected, name), rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(patched, stock, reentrant):
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    layers(patched)[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_same_step(patched, stock)
    assert len(runs) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"])
def test_copies_are_patched_and_have_their_own_weights(family, patched, stock, duplicate):
    twin = duplicate(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert calls(twin).names == PLAIN_CALLS[family]
    assert_same_logits(twin, stock)


def test_stock_transformers_loads_what_it_saves(patched, stock, tmp_path):
    assert list(patched.state_dict()) == list(stock.state_dict())
    patched.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path).to(DEVICE)
    assert_same_bits(loaded.state_dict(), stock.state_dict())
    assert calls(loaded).names == []


def test_compiles_whole(deepseek):
    patched = patch(copy.deepcopy(deepseek))
    for model in patched, deepseek:
        model.set_experts_implementation("batched_mm")
    graphs = []
    layers(patched)[0].compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_same_step(patched, deepseek)
    (code,) = graphs
    assert "mhc_res_ops.hc_post_pre" in code


@pytest.mark.parametrize("how", ["autocast", "cast"])
def test_bfloat16_is_as_close_to_float32_as_stock(patched, stock, how):
    exact = stock(IDS).logits
    if how == "cast":
        patched, stock = patched.bfloat16(), stock.bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=how == "autocast"):
        (ours, grads), (expected, expected_grads) = step(patched), step(stock)
    assert ours.dtype == expected.dtype
    assert relative_error(ours, exact) < 1.25 * relative_error(expected, exact)
    assert {name: g.dtype for name, g in grads.items()} == {name: g.dtype for name, g in expected_grads.items()}


@pytest.mark.parametrize("name", ["attn_hc", "ffn_hc", "input_layernorm", "post_attention_layernorm"])
@pytest.mark.parametrize("family", [deepseek_v4, hy_v4], ids=lambda family: family.__name__)
def test_hooks_see_what_they_see_in_stock(patched, stock, name):
    seen = []
    for model in patched, stock:
        module = layers(model)[0].get_submodule(name)
        module.register_forward_hook(lambda _, args, output: seen.append((args, output)))
    assert_same_step(patched, stock)
    torch.testing.assert_close(*seen, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_global_hooks_see_the_modules_that_they_see_in_stock(deepseek, kind):
    def visits(model):
        seen, register = [], getattr(torch.nn.modules.module, f"register_module_{kind}_hook")
        with register(lambda module, *_: seen.append(type(module).__name__)):
            step(model)
        return [name for name in seen if "Hyper" in name or name == "DeepseekV4RMSNorm"]

    ours, expected = visits(patch(copy.deepcopy(deepseek))), visits(deepseek)
    assert expected.count("DeepseekV4HyperConnection") == 4
    assert sorted(ours) == sorted(expected)


def test_a_token_past_the_routing_table_is_refused_as_in_stock(deepseek):
    """On an accelerator both would end the process with a device-side assertion."""
    deepseek.cpu().resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    ids = torch.tensor([[1, VOCABULARY + 2, 3]])
    for model in patch(copy.deepcopy(deepseek)), deepseek:
        with pytest.raises(IndexError, match="index 66 is out of bounds"):
            model(ids, labels=ids)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients_match_stock(backend):
    def per_sample(model):
        def loss(parameters, ids):
            logits = torch.func.functional_call(model, parameters, ids[None], {"use_cache": False}).logits
            return logits.logsumexp(-1).mean()

        parameters = {name: p.detach() for name, p in model.named_parameters() if "hc" in name or "gate.w" in name}
        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, IDS[:, :3])

    # Stock's sparse attention does not run under vmap.
    stock = shaken(deepseek_v4(layer_types=["sliding_attention"] * 2)).to(DEVICE)
    stock.set_experts_implementation("batched_mm")
    ours, expected = per_sample(patch(copy.deepcopy(stock))), per_sample(stock)
    for name, grad in ours.items():
        assert relative_error(grad, expected[name]) < 5e-3, name


def test_another_norm_is_called(deepseek):
    layers(deepseek)[1].post_attention_layernorm = torch.nn.LayerNorm(32, device=DEVICE)
    assert_same_logits(patch(copy.deepcopy(deepseek)), deepseek)


def test_device_map_with_offloaded_weights(deepseek, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    where = "cpu" if DEVICE.type == "cpu" else 0
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.1"], where)
    places |= {"model.layers.0": "disk", "model.hc_head": "disk"}
    patched = patch(accelerate.dispatch_model(copy.deepcopy(deepseek), places, offload_dir=tmp_path))
    assert layers(patched)[0].ffn_hc.fn.is_meta
    assert {"hc_pre", "hc_post", "hash_topk", "hc_head"} <= set(calls(patched).names)
    assert_same_logits(patched, deepseek)


def test_model_whose_device_map_hooks_were_removed(deepseek):
    hooks = pytest.importorskip("accelerate.hooks")
    for module in deepseek.modules():
        hooks.remove_hook_from_module(hooks.add_hook_to_module(module, hooks.ModelHook()))
    assert calls(patch(deepseek)).names == PLAIN_CALLS[deepseek_v4]


def test_patch_before_the_weights_are_loaded():
    with torch.device("meta"):
        empty = patch(deepseek_v4())
    assert all("patched" in repr(layer.attn_hc) for layer in layers(empty))


def test_router_with_another_scoring_function_or_forward_stays_stock(deepseek):
    stock = shaken(deepseek_v4(scoring_func="sigmoid")).to(DEVICE)
    assert_same_logits(patch(copy.deepcopy(stock)), stock)
    gate = layers(deepseek)[0].mlp.gate
    gate.forward = functools.partial(gate.forward)
    assert calls(patch(deepseek)).names == [name for name in PLAIN_CALLS[deepseek_v4] if name != "hash_topk"]


def bad_table(model):
    layers(model)[0].mlp.gate.tid2eid[5, 1] = 4


def foreign_forward(model):
    layers(model)[1].forward = functools.partial(layers(model)[1].forward)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (bad_table, ValueError, r"layers.0.mlp.gate: tid2eid must hold experts from 0 to 3, got 4 at \[5, 1\]"),
        (foreign_forward, ValueError, "layers.1: its forward must be that of the stock DeepseekV4DecoderLayer"),
        (lambda m: setattr(layers(m)[1].ffn_hc, "hc_sinkhorn_iters", 101), ValueError, "ffn_hc: sinkhorn_iters must"),
        (lambda m: m.cpu().double(), TypeError, "attn_hc: fn must have dtype"),
    ],
)
def test_refusal_changes_nothing(deepseek, spoil, error, message):
    spoil(deepseek)
    classes = [type(module) for module in deepseek.modules()]
    with pytest.raises(error, match=message):
        patch(deepseek)
    assert [type(module) for module in deepseek.modules()] == classes


def test_unknown_models_are_refused():
    with pytest.raises(TypeError, match=r"DeepSeek-V4, GLM5-Next or Hy4 from transformers, .* got Linear"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("deepseek-ai/DeepSeek-V4-Flash")


def test_import_leaves_out_the_slow_packages():
    slow = "{'transformers', 'triton', 'torch.distributed.tensor', 'torch._dynamo'}"
    done = python(
        "-c", f"import sys, torch; a = set(sys.modules); import mhc_res_ops; print({slow} & sys.modules.keys() - a)"
    )
    assert done.stdout == "set()\n", done.stdout + done.stderr


def loss_curve(model, steps):
    """Each token is a fixed function of the one before, or else random."""
    generator = torch.Generator().manual_seed(0)
    successor = torch.randperm(VOCABULARY, generator=generator)
    ids = torch.randint(VOCABULARY, (steps, 16, 64), generator=generator)
    follows = torch.rand(ids.shape, generator=generator) < 0.8
    for at in range(1, ids.shape[-1]):
        ids[..., at] = successor[ids[..., at - 1]].where(follows[..., at], ids[..., at])
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for batch in ids.to(DEVICE):
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


@pytest.mark.accelerator
def test_bfloat16_training_follows_the_stock_loss_curve():
    stock = deepseek_v4(hidden_size=128, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6).to(
        DEVICE, torch.bfloat16
    )
    patched = patch(copy.deepcopy(stock))
    ours, expected = loss_curve(patched, 200), loss_curve(stock, 200)
    gap = (ours / expected - 1).abs()
    print(f"loss {expected[0]:.3f} -> {expected[-1]:.3f} stock, {ours[-1]:.3f} patched; gap at most {gap.max():.2%}")
    assert expected[-1] < expected[0] / 2
    assert gap.max() < 0.01
