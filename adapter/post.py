"""Post-ops: steps that a convolution or inner product applies to its result before it stores it."""

from adapter.primitives.post import Binarize, DepthwiseConv, Eltwise, PRelu, ScaleShift, Sum

__all__ = ["Binarize", "DepthwiseConv", "Eltwise", "PRelu", "ScaleShift", "Sum"]
