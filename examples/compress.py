"""Compresses GPT-2's weights to a low rank, and prints the error and the time beside PyTorch's.

python examples/compress.py [--rank N] [--model NAME] [--device DEVICE]      (needs transformers)
"""

import argparse

import torch
from torch import Tensor
from torch.utils.benchmark import Timer
from transformers import AutoModel

import mhc_res_ops

OVERSAMPLE = 8


def ours(weight: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    return mhc_res_ops.svd_lowrank(weight, rank, oversample=OVERSAMPLE, iters=2)


def pytorchs(weight: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    u, s, v = torch.svd_lowrank(weight, rank + OVERSAMPLE, niter=2)
    return u[:, :rank], s[:rank], v[:, :rank].T


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=128)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 on the model hub, or in a folder")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    options = parser.parse_args(arguments)
    model = AutoModel.from_pretrained(options.model).requires_grad_(False).to(options.device)

    print(f"{'':<36}{'error in relative norm':-^30} {'milliseconds':-^19}")
    print(f"{'weight':<24}{'shape':>12}{'least':>10}{'ours':>10}{'PyTorch':>10}{'ours':>10}{'PyTorch':>10}")
    for name, weight in model.named_parameters():
        if weight.dim() != 2 or not name.startswith(("wte.", "h.0.")):
            continue
        values = mhc_res_ops.svdvals(weight)
        errors, times = [values[options.rank :].norm() / values.norm()], []
        for compress in ours, pytorchs:
            u, s, vh = compress(weight, options.rank)
            errors.append((u * s @ vh - weight).norm() / weight.norm())
            names = {"compress": compress, "weight": weight, "rank": options.rank}
            timer = Timer("compress(weight, rank)", globals=names, num_threads=torch.get_num_threads())
            times.append(timer.timeit(3).mean * 1e3)
        figures = [*(f"{error:>10.4f}" for error in errors), *(f"{time:>10.1f}" for time in times)]
        print(f"{name:<24}{' x '.join(map(str, weight.shape)):>12}", *figures, sep="")


if __name__ == "__main__":
    main()
