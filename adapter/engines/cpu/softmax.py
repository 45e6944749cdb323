"""Softmax: see the tensor as an image whose channels, or whose pixels, are the axis."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Direction
from adapter.core.protocols import Plan
from adapter.engines.cpu.chain import along_axis, image
from adapter.engines.cpu.library import Isa, Kernel, implements, in_turn, type_code, unless_narrower
from adapter.engines.cpu.reorder import zero_padding
from adapter.engines.cpu.tiling import even_piece, round_up, stream_choices
from adapter.primitives.softmax import Softmax

_PIECE = 4096  # elements


@implements(Softmax, "pieces", 50)
def softmax(problem: Softmax, direction: Direction, isa: Isa) -> Plan:
    desc, stored_axis = along_axis(problem.src, problem.axis)
    names = ("src", None, "dst") if direction.is_forward else ("dst", "diff_dst", "diff_src")
    if stored_axis is None:  # blocked channels
        images, seen, along_channels, padding = desc.shape[0], image(desc), True, []
    else:
        sizes = [max(size, 1) for size in desc._stored_shape]
        outer, size, inner = prod(sizes[:stored_axis]), sizes[stored_axis], prod(sizes[stored_axis + 1 :])
        along_channels, padding = (
            inner == 1 and (size >= 6 * isa.lanes or outer < isa.lanes),
            zero_padding(isa, desc, names[2]),
        )
        if inner > 1:
            images, shape = outer, (inner, inner, size)
        else:  # short rows are transposed on the way in, so that each has a lane
            images, shape = 1, (size, size, outer) if along_channels else (outer, 1, size)
        seen = dict(zip(("type", "channels", "block", "pixels"), (type_code(desc.dtype), *shape), strict=True))
    if along_channels:
        channels = seen["channels"]
        rows = _PIECE // round_up(channels, isa.lanes)
        pixels = even_piece(seen["pixels"], rows, 16 if seen["block"] < channels else 4 if rows > 1 else 1)
    else:
        pixels = seen["pixels"]
        channels = even_piece(
            seen["channels"], max(_PIECE // pixels, min(64, 16 * _PIECE // pixels)), 16 if pixels > _PIECE else 32
        )
    kernel = Kernel("softmax", isa, 6 * desc.size).fill(
        [{"image": seen | {"stream": stream}} for stream in stream_choices((3 - direction.is_forward) * desc.nbytes)],
        backward=not direction.is_forward,
        along_channels=along_channels,
        images=images,
        tile_pixels=pixels,
        tile_channels=channels,
    )
    plan = Plan({name: desc for name in names if name}, in_turn([kernel.on(*names), *padding]))
    are_halves = stored_axis is None and seen["block"] == 8 < isa.lanes and seen["channels"] % 8 == 0
    return unless_narrower(are_halves and desc.dtype == "f32", plan)  # which reads them where they lie
