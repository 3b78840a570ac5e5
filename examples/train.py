"""Trains a small transformer with hyper-connections to reverse strings of digits.

python examples/train.py [--steps N] [--device DEVICE]      (needs tqdm)
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

import mhc_res_ops
from mhc_res_ops.nn import HyperConnection, HyperHead

DIGITS = 8
SEPARATOR = 10
STREAMS = 4


class Attention(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Takes and returns the streams [batch, tokens, STREAMS, width]. The hyper-connections apply the two RMSNorms."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attn_hc, self.ffn_hc = HyperConnection(width, STREAMS), HyperConnection(width, STREAMS)
        self.attn_norm, self.ffn_norm = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.attention = Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        y, post, comb = self.attn_hc(x, norm_weight=self.attn_norm)
        x, y, post, comb = self.ffn_hc(x, after=(self.attention(y), post, comb), norm_weight=self.ffn_norm)
        return mhc_res_ops.hc_post(self.mlp(y), x, post, comb)


class Transformer(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SEPARATOR + 1, width)
        self.positions = nn.Parameter(torch.randn(2 * DIGITS, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(HyperHead(width, STREAMS), nn.RMSNorm(width), nn.Linear(width, SEPARATOR))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        return self.head(self.blocks(x[:, :, None].expand(-1, -1, STREAMS, -1)))


def batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Digits, a separator and all but the last of the answer; and the answer."""
    digits = torch.randint(SEPARATOR, (size, DIGITS), device=device)
    answer = digits.flip(1)
    return torch.cat([digits, digits.new_full((size, 1), SEPARATOR), answer[:, :-1]], 1), answer


def main(argv: list[str] | None = None) -> float:
    """Returns the share of digits that the trained model gets right."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", type=torch.device, default=best)
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    model = Transformer().to(arguments.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    progress = trange(arguments.steps, desc=f"training on {arguments.device}")
    for _ in progress:
        ids, answer = batch(32, arguments.device)
        loss = functional.cross_entropy(model(ids)[:, DIGITS:].flatten(0, 1), answer.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    with torch.no_grad():
        ids, answer = batch(256, arguments.device)
        accuracy = (model(ids)[:, DIGITS:].argmax(-1) == answer).float().mean().item()
    print(f"{accuracy:.1%} of the digits of new strings are right")
    return accuracy


if __name__ == "__main__":
    main()
