"""Concat and shuffle, which are reorders, but for a shuffle of the innermost axis."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cpu.chain import along_axis, image, native
from adapter.engines.cpu.library import Isa, Kernel, implements, in_turn, type_code
from adapter.engines.cpu.reorder import copier, same_bits, zero_padding
from adapter.engines.cpu.tiling import even_piece, stream_choices
from adapter.layout import MemoryDesc
from adapter.layout.loops import plan_loops
from adapter.primitives.concat import Concat
from adapter.primitives.shuffle import Shuffle

_PIECE = 4096  # elements


@implements(Concat, "tiled", 50)
def concat(problem: Concat, direction: Direction, isa: Isa) -> Plan:
    inputs, outputs = problem.arguments(direction)
    require(not any(desc._packing for desc in inputs.values()), "a source is packed")
    descs = inputs | outputs
    for name, desc in descs.items():
        if desc.format == "any" or (desc._sums_axes and name in outputs):
            descs[name] = native(desc) if 2 <= desc.ndim <= 5 else MemoryDesc(desc.shape, desc.dtype)
    steps = [
        copier(isa, nests, descs[src].dtype, descs[dst]).on(src, dst, None, None)
        for src, dst, nests in problem._copies(direction, descs)
    ]
    return Plan(descs, in_turn(steps + [step for name in outputs for step in zero_padding(isa, descs[name], name)]))


@implements(Shuffle, "tiled", 50)
def shuffle(problem: Shuffle, direction: Direction, isa: Isa) -> Plan:
    desc, stored_axis = along_axis(problem.src, problem.axis)
    src, dst = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    size, descs = max(desc.shape[problem.axis], 1), {src: desc, dst: desc}
    groups = min(problem.groups, size) if direction.is_forward else max(size // problem.groups, 1)
    if stored_axis is None:  # blocked channels
        images, seen = desc.shape[0], image(desc)
    else:
        outer, inner = prod(desc._stored_shape[:stored_axis]), prod(desc._stored_shape[stored_axis + 1 :])
        images, seen = 1, {"channels": size, "block": size, "pixels": outer}
        if inner > 1 or size > 4 * _PIECE:
            source, target = (
                MemoryDesc((outer, groups, size // groups, inner), desc.dtype, tag) for tag in ("abcd", "acbd")
            )
            copy = copier(isa, plan_loops(source, target), desc.dtype, target).on(src, dst, None, None)
            return Plan(descs, in_turn([copy, *zero_padding(isa, desc, dst)]))
    each, block = size // groups, seen["block"]
    is_whole = each >= isa.lanes if block == size else block == isa.lanes and each % block == 0
    interleaves = groups if 2 <= groups <= 4 and desc.dtype.bits == 32 and is_whole else 0
    kernel = Kernel("shuffle", isa, 3 * desc.size)
    pixels = even_piece(seen["pixels"], min(max(_PIECE // size, 32), 1024) * (8 if interleaves else 1), 16)
    places = kernel.table("int64_t", [(c % each * groups + c // each) * pixels for c in range(size)])
    seen |= {"type": type_code(same_bits(desc.dtype))}
    choices = [{"image": seen | {"stream": stream}} for stream in stream_choices(2 * desc.nbytes)]
    kernel.fill(choices, images=images, tile_pixels=pixels, places=places, interleaves=interleaves)
    return Plan(descs, kernel.on(src, dst))
