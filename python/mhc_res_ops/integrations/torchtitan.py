"""torchtitan's DeepSeek-V4: its three hyper-connection modules, for `patch` and for torchtitan's `--override`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.models.deepseek_v4 import mhc as stock

from ..ops import require
from ..ops.layer import hc_head, hc_pre
from ..ops.split_sinkhorn import MAX_STREAMS
from .patched import Patched, check_connection, post_in_dtype_of_f


class HcPre(Patched, stock.HcPre):
    @dataclass(kw_only=True, slots=True)
    class Config(stock.HcPre.Config):
        """torchtitan builds the class that a Config is defined in."""

    def check(self) -> None:
        check_connection(self.hc_fn, self.hc_mult, self.sinkhorn.sinkhorn_iters, self.sinkhorn.eps)

    def forward(self, x: Tensor) -> tuple[Any, ...]:
        iters, eps = self.sinkhorn.sinkhorn_iters, self.sinkhorn.eps
        return hc_pre(x, self.hc_fn, self.hc_scale, self.hc_base, sinkhorn_iters=iters, eps=eps, rms_eps=self.norm_eps)


class HcPost(Patched, stock.HcPost):
    @dataclass(kw_only=True, slots=True)
    class Config(stock.HcPost.Config):
        pass

    def forward(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        return post_in_dtype_of_f(x, residual, post, comb)


class HcHead(Patched, stock.HcHead):
    @dataclass(kw_only=True, slots=True)
    class Config(stock.HcHead.Config):
        pass

    def check(self) -> None:
        require.tensor("hc_fn", self.hc_fn)
        require.integer("hc_mult", len(self.hc_base), 1, MAX_STREAMS)

    def forward(self, x: Tensor) -> Tensor:
        return hc_head(x, self.hc_fn, self.hc_scale, self.hc_base, eps=self.eps, rms_eps=self.norm_eps)


REPLACEMENTS = {stock.HcPre: HcPre, stock.HcPost: HcPost, stock.HcHead: HcHead}


@override(target=stock.HcPre.Config, exact=True, description="mhc_res_ops.hc_pre")
def pre(config: Any) -> HcPre.Config:
    return derive(config, HcPre.Config)


@override(target=stock.HcPost.Config, exact=True, description="mhc_res_ops.hc_post")
def post(config: Any) -> HcPost.Config:
    return derive(config, HcPost.Config)


@override(target=stock.HcHead.Config, exact=True, description="mhc_res_ops.hc_head")
def head(config: Any) -> HcHead.Config:
    return derive(config, HcHead.Config)
