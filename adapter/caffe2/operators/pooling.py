"""Max, average and ROI pooling."""

from __future__ import annotations

from collections.abc import Callable

from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators.table import Lowering, operator
from adapter.caffe2.operators.window import Window, is_all
from adapter.caffe2.trace import Operand, Trace
from adapter.core.problem import check
from adapter.core.protocols import require
from adapter.graph import Value
from adapter.primitives.pooling import Pooling
from adapter.primitives.roi_pooling import ROIPooling


def pooling(arguments: Arguments, counts_padding: bool = False) -> Callable[[Trace, Value], Value]:
    window = Window(arguments)
    check(window.kernel or window.is_global, "it needs a kernel, or global_pooling")
    check(is_all(window.dilation, 1), "pooling takes no dilation")
    average = "avg_include_padding" if arguments.flag("count_include_pad", counts_padding) else "avg_exclude_padding"
    algorithm = "max" if "Max" in arguments.type else average

    def layer(trace: Trace, x: Value) -> Value:
        if window.is_global:
            return trace.add(Pooling(x.desc, algorithm), src=x)
        x, axes = window.slide(trace, x, window.kernel)
        # Caffe's last window may lie wholly past the input, which the primitive allows only as a rounding up.
        is_past = any(axis.after >= axis.kernel for axis in axes)
        padding = [(axis.before, axis.after if axis.after < axis.kernel else 0) for axis in axes]
        options = dict.fromkeys(("ceil_mode", "keep_last_window", "divide_by_kernel"), is_past)
        y = trace.add(Pooling(x.desc, algorithm, window.kernel, window.stride, padding, **options), src=x)
        for position, axis in enumerate(axes, 2):
            y = trace.graph.slice(y, position, 0, axis.out)
        check(y.shape[2:] == tuple(axis.out for axis in axes), f"pads {window.pads} must be smaller than the kernel")
        return y

    return layer


@operator(*(f"{kind}Pool{rank}" for kind in ("Max", "Average") for rank in ("", "1D", "2D", "3D")))
def pool(arguments: Arguments) -> Lowering:
    layer, channels_last = pooling(arguments), arguments.channels_last()
    return lambda trace, x: trace.result(layer(trace, trace.floats(x, channels_last)), channels_last)


@operator("RoIPool", inputs=(2,), outputs=(1, 2))
def roi_pool(arguments: Arguments) -> Lowering:
    require(arguments.outputs == 1, "its second output, the argmaxes for training, is not computed")
    size = [arguments.integer(name, 1, 1) for name in ("pooled_h", "pooled_w")]
    scale, channels_last = arguments.number("spatial_scale", 1.0), arguments.channels_last()
    check(scale > 0, f"spatial_scale must be positive, not {scale}")

    def lower(trace: Trace, image: Operand, regions: Operand) -> Operand:
        x, rois = trace.floats(image, channels_last), trace.floats(regions)
        return trace.result(trace.add(ROIPooling(x.desc, rois.desc, size, scale), src=x, rois=rois), channels_last)

    return lower
