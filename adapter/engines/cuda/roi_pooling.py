"""Pooling of regions of interest."""

from __future__ import annotations

from math import prod

import numpy as np

from adapter.core.arrays import address
from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.formats import image_strides, native_descs, plain
from adapter.engines.cuda.launch import Call, Launch, blocks_for, ceil_div, divisor, implements, plan
from adapter.engines.cuda.sources import constant
from adapter.layout import DataType
from adapter.primitives.roi_pooling import ROIPooling


@implements(ROIPooling, "channels", 50, FORWARD)
def roi_pooling(problem: ROIPooling, direction: Direction) -> Plan:
    descs = native_descs(problem, direction) | {"rois": plain(problem.rois, DataType.f32)}
    descs["src"] = problem.src.replace(format="nhwc")  # so that neighbouring threads read neighbouring channels
    src, dst = descs["src"], descs["dst"]
    require(max(src.shape[2:]) < 2**31, "a side of the map is past the limit of 2**31 - 1")
    extents = (ceil_div(src.shape[1], 4), dst.shape[3], dst.shape[2])
    count = dst.shape[0] * prod(extents)

    def check_regions(call: Call) -> None:
        """The one place where the host waits for the GPU: a kernel could not raise for a bad batch index."""
        rois = np.empty(problem.rois.shape, np.float32)
        call.move(address(rois), call["rois"], rois.nbytes)
        call.stream.synchronize()
        call["live"] = len(problem._live(rois))

    pool = Launch(
        "roi_pooling.pool",
        "mixed",
        blocks_for(count),
        ["src", "rois", "dst", "live"],
        "roi_pooling",
        type=constant(src.dtype),
        bilinear=problem.algorithm == "bilinear",
        height=src.shape[2],
        width=src.shape[3],
        scale=problem.spatial_scale,
        count=count,
        channels=src.shape[1],
        extents=list(map(divisor, extents)),
        src=image_strides(src),
        dst=image_strides(dst),
    )
    return plan(descs, [check_regions, pool])
