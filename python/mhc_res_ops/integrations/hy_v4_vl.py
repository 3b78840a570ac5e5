"""Hy4-VL, whose language model is Hy4's under other names."""

from transformers.models.hy_v4_vl import modeling_hy_v4_vl as stock

from .hy_v4 import ConnectionWithoutMatrix, Layer
from .hyper_connection import Head


class HYV4VLHyperConnection(ConnectionWithoutMatrix, stock.HYV4VLHyperConnection):
    pass


class HYV4VLHyperHead(Head, stock.HYV4VLHyperHead):
    pass


class HYV4VLDecoderLayer(Layer, stock.HYV4VLDecoderLayer):
    stock_norm = stock.HYV4VLRMSNorm


REPLACEMENTS = {
    stock.HYV4VLHyperConnection: HYV4VLHyperConnection,
    stock.HYV4VLHyperHead: HYV4VLHyperHead,
    stock.HYV4VLDecoderLayer: HYV4VLDecoderLayer,
}
