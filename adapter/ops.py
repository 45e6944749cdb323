"""The primitives as functions: a framework's tensor in, that framework's tensor out.

Each also takes `engine`, `out`, and `layout`, which says how to read activations and write the result.
"""

from adapter.primitives.convolution import conv, conv_transpose
from adapter.primitives.inner_product import linear
from adapter.primitives.lrn import lrn
from adapter.primitives.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool

__all__ = ["adaptive_avg_pool", "adaptive_max_pool", "avg_pool", "conv", "conv_transpose", "linear", "lrn", "max_pool"]
