"""Pooling of regions of interest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from adapter.core.call import Operation, call
from adapter.core.problem import FORWARD, Descs, Direction, Problem, check, check_desc, one_of, real
from adapter.errors import InvalidArgument
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS, INTEGERS
from adapter.primitives.channels import as_parameter
from adapter.primitives.window import Sizes, check_image, per_axis


@dataclass(frozen=True, slots=True)
class ROIPooling(Problem):
    """Each row of `rois` is (batch index, x1, y1, x2, y2). A batch index of -1 ends the list; the rest of dst is 0.

    For "max", the corners times `spatial_scale` are pixels; a NaN corner counts as 0, and a huge one as 2**30. For
    "bilinear", they are fractions of the map, and a sample outside it is 0.
    """

    src: MemoryDesc
    rois: MemoryDesc
    output_size: Sizes
    spatial_scale: float = 1.0
    algorithm: str = "max"

    def __post_init__(self) -> None:
        check_image("src", self.src, FLOATS, range(4, 5))
        check_desc("rois", self.rois, (*FLOATS, *INTEGERS))
        check(self.rois.shape[1:] == (5,), f"rois must have shape (regions, 5), not {self.rois.shape}")
        one_of("algorithm", self.algorithm, ("max", "bilinear"))
        check(
            real("spatial_scale", self.spatial_scale) > 0, f"spatial_scale must be positive, not {self.spatial_scale}"
        )
        self._set(output_size=per_axis("output_size", self.output_size, 2), spatial_scale=float(self.spatial_scale))

    @property
    def directions(self) -> tuple[Direction, ...]:
        return FORWARD

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        shape = (self.rois.shape[0], self.src.shape[1], *per_axis("output_size", self.output_size, 2))
        return {"src": self.src, "rois": self.rois}, {"dst": self.src.replace(shape=shape)}

    def _live(self, rois: np.ndarray) -> np.ndarray:
        """The rows before the end of the list, checked."""
        live = rois[: np.append(rois[:, 0] == -1, True).argmax()]
        batch = live[:, 0].astype(float)
        for row in np.flatnonzero(~((batch >= 0) & (batch < self.src.shape[0]) & (batch == np.floor(batch))))[:1]:
            raise InvalidArgument(f"ROI {row} has batch index {batch[row]:g}, out of range for src {self.src.shape}")
        return live


_ROI_POOL = Operation(lambda descs, *options: ROIPooling(descs["src"], descs["rois"], *options))


def roi_pool(
    x: Any,
    rois: Any,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    algorithm: str = "max",
    *,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Pool each region (batch index, x1, y1, x2, y2) into `output_size`, by "max" or "bilinear"."""
    inputs = {"src": x, "rois": as_parameter(rois)}
    return call(_ROI_POOL, inputs, (output_size, spatial_scale, algorithm), engine, out, layout)
