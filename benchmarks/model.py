"""Measures a DeepSeek-V4 of the real width on an NVIDIA GPU: stock and patched, each eager and compiled.

python benchmarks/model.py [--only REGEX] [--out FILE]
python benchmarks/model.py --table      rewrites the table in docs/models.md from the saved results
"""

import argparse
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import triton
from torch import Tensor

import mhc_res_ops
from timing import Call
from turns import in_turns

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
DEVICE = "cuda"
BATCH, LENGTH = 16, 512
LAYERS = 2
# The other sizes are transformers' defaults, those of DeepSeek-V4-Flash. The vocabulary shrinks with the depth.
CONFIG = {
    "num_hidden_layers": LAYERS,
    "n_routed_experts": 8,
    "vocab_size": 8192,
    "layer_types": ["sliding_attention"] * LAYERS,
    "mlp_layer_types": ["hash_moe"] * LAYERS,
}
WHO = ("stock", "patched", "stock, compiled", "patched, compiled")


def build(who: str, layers: int) -> Any:
    """bfloat16, with the hyper-connections' parameters in float32."""
    torch.manual_seed(0)
    config = transformers.DeepseekV4Config(**CONFIG)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    del model.model.layers[layers:]
    model.model.hc_head.float()
    for layer in model.model.layers:
        layer.attn_hc.float()
        layer.ffn_hc.float()
        table = layer.mlp.gate.tid2eid
        table.copy_(torch.rand(len(table), config.n_routed_experts).argsort()[:, : table.shape[1]])
    if "patched" in who:
        mhc_res_ops.patch(model)
    if "compiled" in who:
        for module in *model.model.layers, model.model.hc_head:
            module.compile()
    return model


def training_step(model: Any) -> Call:
    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH), device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class NoAttention(torch.nn.Module):
    def forward(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        return hidden_states, None


class NoExperts(torch.nn.Module):
    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        return hidden_states


def mhc(model: Any) -> Call:
    """The forward and backward of the layers and the head, with sublayers and norms that return their input."""
    layers, head, config = model.model.layers, model.model.hc_head, model.config
    for layer in layers:
        layer.self_attn, layer.mlp = NoAttention(), NoExperts()
        layer.input_layernorm = layer.post_attention_layernorm = torch.nn.Identity()
    streams = torch.randn(BATCH, LENGTH, config.hc_mult, config.hidden_size, dtype=torch.bfloat16, device=DEVICE)
    leaves, grad = (
        [streams.requires_grad_(), *layers.parameters(), *head.parameters()],
        torch.randn_like(streams[:, :, 0]),
    )

    def step() -> None:
        x = streams
        for layer in layers:
            x = layer(x)
        torch.autograd.grad(head(x), leaves, grad)

    return step


def decode(model: Any) -> Call:
    """One greedy token for one sequence, whose prompt fills the attention window."""
    cache = transformers.DynamicCache(config=model.eval().config)
    ids = torch.randint(model.config.vocab_size, (1, LENGTH), device=DEVICE)

    @torch.no_grad()
    def step() -> None:
        nonlocal ids
        ids = model(ids, None, None, cache).logits[:, -1:].argmax(-1)  # the cache's keyword differs between releases

    with torch.compiler.set_stance("force_eager"):
        step()
    model.set_experts_implementation("batched_mm")  # as generate does after the prompt
    return step


# What to run, and how many times.
WORKS = {
    "training step": (training_step, 7),
    "mHC": (mhc, 21),
    "decode": (decode, 101),
}


def milliseconds(call: Call) -> float:
    """By the host's clock: a model is bound by the host as much as by the device."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def warmed_up(work: str, who: str, layers: int = LAYERS) -> Call:
    call = WORKS[work][0](build(who, layers))
    for _ in range(3):
        call()
    return call


def measure(work: str, who: str) -> dict[str, float]:
    call = warmed_up(work, who)
    torch.cuda.reset_peak_memory_stats()
    with torch.compiler.set_stance("fail_on_recompile"):
        figures = {f"{work}, ms": statistics.median(milliseconds(call) for _ in range(WORKS[work][1]))}
    if work == "training step":
        figures["peak memory, GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return {f"{name} | {who}": round(figure, 2) for name, figure in figures.items()}


def warm_up(work: str, who: str) -> None:
    if work == "decode" or (work == "training step" and "compiled" not in who):
        warmed_up("decode", who)  # an eager step has little to compile, and all four would not fit in memory
    else:
        warmed_up(work, who, layers=1)  # the layers share their graphs


def write_table(setup: dict[str, str], results: dict[str, float]) -> None:
    rows = [["", *WHO], ["---", *["--:"] * len(WHO)]]
    for name in "training step, ms", "peak memory, GiB", "mHC, ms", "decode, ms":
        figures = [results.get(f"{name} | {who}") for who in WHO]
        rows.append([name, *("not measured" if figure is None else f"{figure:.1f}" for figure in figures)])
    versions = ", ".join(f"{name} {version}" for name, version in setup.items() if name != "gpu")
    table = f"On one {setup['gpu']}, with {versions}:\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    PAGE.write_text(re.sub(r"(?<=<!-- table -->\n).*\n\n(\|.*\n)*", table, PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="cases whose 'work | who' matches this; others keep figures from the same set-up"
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("model_results.json"))
    parser.add_argument("--table", action="store_true", help="measure nothing, and write the results into the manual")
    arguments = parser.parse_args()
    if arguments.table:
        write_table(**json.loads(arguments.out.read_text()))
        return
    cases = [(work, who) for work in WORKS for who in WHO if re.search(arguments.only, f"{work} | {who}")]
    if not cases:
        parser.error(f"--only matches no case; the works are {list(WORKS)}, each for {list(WHO)}")
    versions = {package.__name__: package.__version__ for package in (torch, triton, transformers)}
    setup = {"gpu": torch.cuda.get_device_name(), **versions}
    saved = json.loads(arguments.out.read_text()) if arguments.only and arguments.out.exists() else {}
    results = saved["results"] if saved.get("setup") == setup else {}
    for figures in in_turns(warm_up, measure, cases):
        print(figures, flush=True)
        results |= figures
        saved = {"setup": setup, "results": dict(sorted(results.items()))}
        arguments.out.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
