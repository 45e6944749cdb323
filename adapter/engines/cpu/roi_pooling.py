"""Pooling of regions of interest."""

from __future__ import annotations

from collections.abc import Mapping

from adapter.core.arrays import host_array
from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan
from adapter.core.tensor import Tensor
from adapter.engines.cpu.chain import image, native_descs
from adapter.engines.cpu.library import Isa, Kernel, implements
from adapter.engines.cpu.tiling import even_piece, round_up
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.roi_pooling import ROIPooling

_TILE_CHANNELS = 64


@implements(ROIPooling, "channels", 50, FORWARD)
def roi_pooling(problem: ROIPooling, direction: Direction, isa: Isa) -> Plan:
    descs = native_descs(problem, direction) | {"rois": MemoryDesc(problem.rois.shape, DataType.f32)}
    if image(descs["src"])["block"] == 1:  # regions overlap, so one reorder of the map costs less than one of each
        descs["src"] = descs["src"].replace(format="nhwc")
    (batch, channels, height, width), source, dst = problem.src.shape, image(descs["src"]), descs["dst"]
    is_blocked = source["block"] < channels
    pool = (
        Kernel("roi_pooling", isa, 8 * dst.size)
        .fill(
            src=source,
            dst=image(dst),
            bilinear=problem.algorithm == "bilinear",
            scale=problem.spatial_scale,
            batch=batch,
            height=height,
            width=width,
            regions=dst.shape[0],
            out_height=dst.shape[2],
            out_width=dst.shape[3],
            tile_channels=round_up(_TILE_CHANNELS, source["block"])
            if is_blocked
            else even_piece(channels, _TILE_CHANNELS, 16),
        )
        .on("src", "rois", "dst")
    )

    def run(tensors: Mapping[str, Tensor]) -> None:
        problem._live(host_array(tensors["rois"]))
        pool(tensors)

    return Plan(descs, run)
