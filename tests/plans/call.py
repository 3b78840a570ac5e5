"""A call of a public op, described by its sizes and options."""

import functools
import math
from dataclasses import dataclass, field

import torch

from mhc_res_ops.cli.compare import as_tuple, is_floating, placed
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.ops.layer import hc_pre_through
from mhc_res_ops.ops.shifted import hc_shifted_pre_through

# What a patched model calls in the place of hc_pre and hc_shifted_pre.
THROUGH, SHIFTED_THROUGH = "hc_pre_through", "hc_shifted_pre_through"
_THROUGH = {THROUGH: hc_pre_through, SHIFTED_THROUGH: hc_shifted_pre_through}
_THROUGH_OPTIONS = {"sinkhorn_iters": 20, "eps": 1e-6, "rms_eps": 1e-6, "norm_eps": 1e-6}


def _other_integers(x):
    return x.to(torch.int32 if x.dtype == torch.int64 else torch.int64) if torch.is_tensor(x) else x


@functools.cache
def _meta_sample(name, tokens, dtype, **sizes):
    with torch.device("meta"):
        return ENTRIES[name].sample(tokens, dtype, **sizes)


@dataclass(frozen=True)
class Call:
    op: str
    tokens: int
    dtype: torch.dtype
    sizes: dict  # for the `sample` of the op's entry
    options: dict = field(default_factory=dict)  # for the op
    norm: bool = False
    narrow: bool = False  # whether the parameters have `dtype` too, and integers their other width
    sliced: bool = False  # whether the first argument is a view with a gap after each row
    unaligned: bool = False  # whether it is contiguous, but starts at an odd address
    used: tuple[int, ...] | None = None  # the outputs that get a gradient; None for all

    def __str__(self):
        flags = [name for name in ("norm", "narrow", "sliced", "unaligned") if getattr(self, name)]
        settings = self.sizes | self.options | ({} if self.used is None else {"used": self.used})
        words = [self.op, str(self.tokens), str(self.dtype).removeprefix("torch."), *flags]
        return " ".join([*words, *(f"{name}={value}" for name, value in settings.items())])

    @property
    def entry(self):
        return ENTRIES[self.op.removesuffix("_through")]

    @property
    def values(self):
        """Roughly how many the inputs hold."""
        return self.tokens * math.prod(filter(None, self.sizes.values()))

    def sample(self):
        """Random arguments on the default device. A norm's weight comes last."""
        return self._completed(list(self.entry.sample(self.tokens, self.dtype, **self.sizes)), torch.randn)

    def _completed(self, arguments, new_weight):
        if self.norm:
            arguments.append(new_weight(self.sizes["width"]))
        if self.narrow:
            arguments = [x.to(self.dtype) if is_floating(x) else _other_integers(x) for x in arguments]
        return arguments

    def viewed(self, arguments):
        """The same values, laid out as this call has them."""
        first, *rest = arguments
        if self.sliced:
            view = first.new_empty(*first.shape[:-1], first.shape[-1] + 3)[..., :-3]
        elif self.unaligned:
            view = first.new_empty(first.numel() + 1)[1:].view(first.shape)
        else:
            return arguments
        return [view.copy_(first.detach()).requires_grad_(), *rest]

    def _with_options(self, function, *arguments):
        if self.norm:
            # With a tiny eps the norm undoes a lone stream's `pre` or a lone column, whose gradient is only rounding.
            lone = {"norm_eps": 0.5} if 1 in (self.sizes.get("n"), self.sizes["width"]) else {}
            return as_tuple(function(*arguments[:-1], norm_weight=arguments[-1], **lone | self.options))
        return as_tuple(function(*arguments, **self.options))

    def ours(self, *arguments):
        if self.op in _THROUGH:
            return self._with_options(functools.partial(_THROUGH[self.op], **_THROUGH_OPTIONS), *arguments)
        return self._with_options(self.entry.function, *arguments)

    def exact(self, *arguments):
        outputs = self._with_options(self.entry.exact(self.dtype), *arguments)
        return (arguments[0].clone(), *outputs) if self.op in _THROUGH else outputs

    def differentiated(self, outputs):
        return [y for index, y in enumerate(outputs) if y.requires_grad and (self.used is None or index in self.used)]

    def launch(self, before_backward=lambda: None):
        """Make the call on tensors that are never written, and so take no memory. No kernel may run."""
        shapes = _meta_sample(self.entry.name, self.tokens, self.dtype, **self.sizes)
        arguments = [torch.empty(x.shape, dtype=x.dtype) if torch.is_tensor(x) else x for x in shapes]
        arguments = self.viewed(placed(self._completed(arguments, torch.empty), "cpu"))
        outputs = self.differentiated(self.ours(*arguments))
        before_backward()
        if outputs:
            torch.autograd.grad(outputs, list(filter(is_floating, arguments)), [torch.empty_like(y) for y in outputs])
