"""The primitives as functions: a framework's tensor in, that framework's tensor out.

Each also takes `engine`, `out`, and `layout`, which says how to read activations and write the result.
"""

from adapter.primitives.batch_norm import batch_norm
from adapter.primitives.binary import binarize, binary_conv
from adapter.primitives.broadcast import add, multiply
from adapter.primitives.concat import concat
from adapter.primitives.convolution import conv, conv_transpose
from adapter.primitives.depthwise import prelu, scale_shift
from adapter.primitives.eltwise import eltwise, relu
from adapter.primitives.inner_product import linear
from adapter.primitives.lrn import lrn
from adapter.primitives.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from adapter.primitives.rnn import rnn
from adapter.primitives.roi_pooling import roi_pool
from adapter.primitives.shuffle import shuffle
from adapter.primitives.softmax import softmax
from adapter.primitives.sum import sum

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "avg_pool",
    "batch_norm",
    "binarize",
    "binary_conv",
    "concat",
    "conv",
    "conv_transpose",
    "eltwise",
    "linear",
    "lrn",
    "max_pool",
    "multiply",
    "prelu",
    "relu",
    "rnn",
    "roi_pool",
    "scale_shift",
    "shuffle",
    "softmax",
    "sum",
]
