"""Pooling of regions of interest."""

from __future__ import annotations

from math import prod

import numpy as np

from adapter.core.arrays import address
from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.formats import image_strides, native_descs, plain
from adapter.engines.cuda.launch import Call, Launch, implements, plan
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import PACK_BYTES, blocks_for, divisor, lanes_for
from adapter.layout import DataType
from adapter.primitives.roi_pooling import ROIPooling


@implements(ROIPooling, "channels", 50, FORWARD)
def roi_pooling(problem: ROIPooling, direction: Direction) -> Plan:
    descs = native_descs(problem, direction) | {"rois": plain(problem.rois, DataType.f32)}
    descs["src"] = problem.src.replace(format="nhwc")  # so that neighbouring threads read neighbouring channels
    src, dst = descs["src"], descs["dst"]
    require(max(src.shape[2:]) < 2**31, "a side of the map is past the limit of 2**31 - 1")
    lanes = lanes_for([DataType.f32], src.shape[1])
    extents = (src.shape[1] // lanes, dst.shape[3], dst.shape[2])
    count = dst.shape[0] * prod(extents)

    def check_regions(call: Call) -> None:
        """The one place where the host waits for the GPU: a kernel could not raise for a bad batch index."""
        rois = np.empty(problem.rois.shape, np.float32)
        call.move(address(rois), call["rois"], rois.nbytes)
        call.stream.synchronize()
        call["live"] = PACK_BYTES * len(problem._live(rois))

    form = {"type": constant(src.dtype), "lanes": lanes, "is_bilinear": problem.algorithm == "bilinear"}
    fields = {
        "height": src.shape[2],
        "width": src.shape[3],
        "scale": problem.spatial_scale,
        "count": count,
        "extents": list(map(divisor, extents)),
        "src": image_strides(src),
        "dst": image_strides(dst),
    }
    pool = Launch("roi_pooling.pool", blocks_for(count), ["src", "rois", "dst", "live"], form, fields)
    return plan(descs, [check_regions, pool])
