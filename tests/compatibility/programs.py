"""What write.py stores and the tests rebuild. It uses only what the manual of release 0.1.0 describes."""

import torch

import mhc_res_ops as ops


class EveryOp(torch.nn.Module):
    """Each op once, on streams x [T, 2, 4] and token ids [T]. No option has its default, so that a lost one shows."""

    def __init__(self):
        super().__init__()
        shared = {"eps": 0.02, "rms_eps": 0.3}
        self.connection = ops.nn.HyperConnection(4, 2, sinkhorn_iters=2, convention="mindspeed", **shared)
        self.head = ops.nn.HyperHead(4, 2, **shared)
        self.h_res, self.norm_weight = (torch.nn.Parameter(torch.randn(shape)) for shape in [(2, 2), 4])
        self.gain = torch.nn.Parameter(torch.randn(2, 4))  # every op passes a gradient to this
        self.table = torch.nn.Buffer(torch.randint(8, (5, 3)))

    def forward(self, x, ids):
        x = x * self.gain
        hc, flat = self.connection, x.flatten(1)
        y, post, comb = hc(x)
        return (
            y,
            ops.hc_post(y, x, post, comb),
            *hc(x, after=(y, post, comb), norm_weight=self.norm_weight, norm_eps=0.1),
            self.head(x),
            ops.mhc_res(x.transpose(0, 1), self.h_res),
            *ops.hc_split_sinkhorn(flat, hc.scale, hc.base, 2, 3, 0.01, convention="mindspeed"),
            ops.sinkhorn(x, 2),
            *ops.hash_topk(flat, ids, self.table, 1, 2.5),
            *ops.svd(x, rank=1),
            ops.svdvals(x),
        )


def results(module, outputs):
    """The outputs, and the gradient of each parameter for a loss that uses all of them."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    parameters = dict(module.named_parameters())
    grads = torch.autograd.grad(sum(y.sin().sum() for y in outputs), [*parameters.values()], allow_unused=True)
    found = {name: grad for name, grad in zip(parameters, grads, strict=True) if grad is not None}
    return {"outputs": [y.detach() for y in outputs], "gradients": found}
