"""The arguments of Caffe2's ConvFusion, in this library's terms."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from adapter.core.problem import check
from adapter.primitives import post


class ConvAlgorithm(IntEnum):
    CONV_ALGORITHM_AUTO = 0
    CONV_ALGORITHM_WINOGRAD = 1

    @property
    def algorithm(self) -> str:
        """For `ops.conv`."""
        return "winograd" if self is ConvAlgorithm.CONV_ALGORITHM_WINOGRAD else "auto"


class FusionType(IntEnum):
    FUSION_UNKNOWN = 0
    FUSION_CONV_RELU = 1
    FUSION_CONV_SUM = 2
    FUSION_CONV_SUM_RELU = 3

    def post_ops(self, residual: Any = None) -> list[post.PostOp]:
        """For `ops.conv`. Caffe2 sums in place: to do the same, also pass the residual as `out`."""
        sums, rectifies = self >= FusionType.FUSION_CONV_SUM, self % 2 == 1
        check(sums == (residual is not None), f"{self.name} takes {'a' if sums else 'no'} residual")
        return [*[post.Sum(residual)] * sums, *[post.Eltwise("relu")] * rectifies]
