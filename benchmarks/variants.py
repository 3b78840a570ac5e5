"""Times the shifted layer and the layer without a matrix on an NVIDIA GPU, beside DeepSeek-V4's layer and their peers.

python benchmarks/variants.py [--out FILE]
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import peers
from cases import BF16, SUBLAYERS, sample
from timing import Call, device_time, forward, peak_memory, training
from turns import in_turns

# Each form of the layer: its widths, of which the first is its model's, and who is timed at that one.
FORMS = {
    "shifted": ([5120, 2560, 4096, 7168], ["ours", "ours, V4's layer", "torch.compile", "vLLM"]),
    "no matrix": ([6144, 2816, 5120], ["ours", "ours, V4's layer", "torch.compile"]),
}
TOKENS, DECODED, OTHER_TOKENS = 8192, 32, (1, 128, 2500, 20000)
WEIGHTS = 4  # of a sublayer: fn, scale, base and the norm's weight


def arguments(form: str, tokens: int, width: int) -> tuple[Any, ...]:
    """Of the fused op, with the norm's weight last."""
    norm_weight = torch.randn(width, dtype=BF16, device="cuda")
    if form == "shifted":
        return *sample("hc_shifted_post_pre", tokens, BF16, 4, width), norm_weight
    return *sample("hc_post_pre", tokens, BF16, 4, width, matrix=form != "no matrix"), norm_weight


def chain(layer: peers.Layer, starts: int, *tensors: Tensor) -> Tensor:
    """Sublayers that return their input. The first gets `starts` tensors: the streams, and if shifted, pre."""
    x, (y, *carried) = tensors[0], layer.pre(*tensors[: starts + WEIGHTS])
    for first in range(starts + WEIGHTS, len(tensors), WEIGHTS):
        x, y, *carried = layer.post_pre(y, x, *carried, *tensors[first : first + WEIGHTS])
    return layer.post(y, x, *carried[-2:])


def training_step(layer: peers.Layer, form: str, tokens: int, width: int) -> Call:
    inputs, starts = arguments(form, tokens, width), 2 if form == "shifted" else 1
    weights = [weight.clone() for weight in inputs[-WEIGHTS:] * SUBLAYERS]
    return training(functools.partial(chain, layer, starts), *inputs[1 : 1 + starts], *weights)


def figures(form: str, width_text: str, who: str, timed: bool = True) -> dict[str, float]:
    """By 'work | size | who'. Unless `timed`, it only makes the calls, so that they compile."""
    width, found = int(width_text), {}
    run_as = "V4" if "V4" in who else form
    layer = peers.normed_layer(who.partition(",")[0], shifted=run_as == "shifted")
    others = OTHER_TOKENS if who == "ours" and width == FORMS[form][0][0] else ()

    def note(work: str, tokens: int, call: Call, measure: Any = device_time, per: int = 1) -> None:
        figure = measure(call) / per if timed else call()
        found[f"{form}, {work} | {tokens}, D = {width} | {who}"] = float(f"{figure:.5g}") if timed else 0.0

    for count in TOKENS, DECODED, *others:
        tokens = count if timed or who == "torch.compile" else min(count, 256)
        note("post then pre", tokens, forward(layer.post_pre, *arguments(run_as, tokens, width)))
        if count > 128 and who != "vLLM":  # which has no backward
            step = training_step(layer, run_as, tokens, width)
            note("training per sublayer", tokens, step, per=SUBLAYERS)
            if count == TOKENS:
                note("training, peak MiB", tokens, step, peak_memory)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("variants_results.json"))
    cases = [(form, str(widths[0]), who) for form, (widths, whom) in FORMS.items() for who in whom]
    cases += [(form, str(width), "ours") for form, (widths, _) in FORMS.items() for width in widths[1:]]
    out = parser.parse_args().out
    results: dict[str, float] = {}
    for found in in_turns(functools.partial(figures, timed=False), figures, cases):
        print(*(f"{case} | {figure}" for case, figure in found.items()), sep="\n", flush=True)
        results |= found
        out.write_text(json.dumps(dict(sorted(results.items())), indent=1) + "\n")


if __name__ == "__main__":
    main()
