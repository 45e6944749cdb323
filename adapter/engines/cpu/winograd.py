"""Winograd's 3x3 convolution, the cost model that `auto` asks, and the reorder that fills `wino_fmt`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from adapter.core.config import current
from adapter.core.memory import allocate
from adapter.core.primitive import copy_into
from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.engines.cpu.convolution import dot_of
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, implements, type_code
from adapter.engines.cpu.patch import Patch, Sweep, choose_tile, share_evenly, sweeps
from adapter.engines.cpu.tiling import ceil_div, even_piece, round_up
from adapter.engines.cpu.weighted import FORWARD_OR_DATA, Pass, fitted_width, image_of, in_panels
from adapter.layout import DataType, MemoryDesc
from adapter.layout.desc import Packing
from adapter.primitives import post
from adapter.primitives.weighted import Weighted

_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}  # and infinity
_INTEGER_MATRICES = {  # that transform the weights; winograd.c has the other two transforms
    2: [[-2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    4: [[6, 0, 0], [1, 1, 1], [1, -1, 1], [1, 2, 4], [1, -2, 4], [0, 0, 6]],
}
_TRANSFORMED = 65536  # words of the source in one task, for the second-level cache
_FEWEST, _MOST = 24, 60  # tiles in one task
_TILE_CHANNELS = 64
_WIDTHS = (4, 8, 16, 32, 48, 64)  # of a panel of weights

# The cost model, in cycles of one core: for a vector of products, a vector of one tile's transform, and a vector of
# weights to pack; and the bytes of weights that arrive in a cycle, from the last cache and from memory.
_PRODUCT = {"floats": 0.55, "pairs": 0.3, "quads": 0.15}
_TRANSFORM = {2: 70, 4: 220}
_PACK, _CACHED, _BANDWIDTH = 6, 14, 5
_CACHE = 12 << 20  # bytes; not the real size, since the choice changes how results are rounded


def _packed(shape: tuple[int, ...], dtype: DataType, m: int, widen: int, width: int, zero_point: int) -> MemoryDesc:
    inputs, outputs = shape[:2] if widen else shape[1::-1]
    stored = (ceil_div(outputs, width), m + 2, m + 2, round_up(inputs, 32 // dtype.bits) * width)
    return MemoryDesc(shape, dtype, "wino_fmt", _packing=Packing(stored, (m, widen, width, zero_point)))


def _tiles(work: Pass, m: int) -> tuple[list[Sweep], list[int]]:
    """The axes, with m positions to a cycle, and the cycles of one task."""
    axes = sweeps(work.batch, work.axes, work.widen)
    for i in (2, 3):
        taps = tuple((k, axes[i].offsets[0] + k) for k in range(m + 2))
        axes[i] = replace(axes[i], period=m, stride=m, phases=(taps,))
    words = work.inputs if work.problem.src.dtype.is_float else ceil_div(work.inputs, 2)
    most = max(_FEWEST, min(_MOST, _TRANSFORMED // ((m + 2) ** 2 * words)))
    return axes, choose_tile(axes, most, most if prod(axis.cycles for axis in axes[1:]) > 2 * most else 2 * most, 0)


def _round_words(work: Pass, m: int) -> int:
    """The words of the source that are summed before their tiles are transformed back."""
    if work.problem.src.dtype.is_float:
        return work.inputs
    exact = (2**25 - 1) * work.inputs // work.problem._largest_sum // 2
    return even_piece(ceil_div(work.inputs, 2), exact if m == 4 else work.inputs)


def _cost(work: Pass, m: int) -> float:
    """Of F(m, 3), or with m = 0, of the direct algorithm."""
    problem, lanes = work.problem, work.isa.lanes
    dot, vectors = dot_of(problem, work.isa), ceil_div(work.outputs, lanes)
    weights = work.inputs * vectors * ((m + 2) ** 2 if m else 9)
    packing = 0 if problem.weights.format in ("any", "wino_fmt") else _PACK * weights * (1.5 if m else 1)
    size = weights * lanes * (4 if dot == "floats" else 2 if m else 1)
    fetch = size / (_CACHED if size <= _CACHE else _BANDWIDTH)
    if not m:
        inside = prod(max(1 - (a.before + a.after) / (3 * a.out), 0.3) for a in work.axes) if dot != "quads" else 1
        return packing + max(work.descs[work.target].size / work.outputs * weights * inside * _PRODUCT[dot], fetch)
    axes, cycles = _tiles(work, m)
    tiles = prod(axis.cycles for axis in axes)
    fetches = prod(ceil_div(axis.cycles, n) for axis, n in zip(axes, cycles, strict=True))
    idle = max(0.75 * lanes / max(work.inputs, 1), 1)  # a shorter sum takes no less time to start and store
    products = tiles * weights * idle * _PRODUCT["floats" if dot == "floats" else "pairs"]
    words = work.inputs if dot == "floats" else ceil_div(work.inputs, 2)
    transforms = tiles * (ceil_div(words, lanes) + vectors * ceil_div(words, _round_words(work, m))) * _TRANSFORM[m]
    is_one_task = tiles < _FEWEST // 2 and work.outputs <= _TILE_CHANNELS
    return packing + (max(products, fetches * fetch) + transforms) * (1 + is_one_task)


@implements(Weighted, "winograd", 60, FORWARD_OR_DATA)
def winograd(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(problem.algorithm != "direct", "the algorithm is direct")
    require(not problem._winograd_refusal, str(problem._winograd_refusal))
    floats, work, given = problem.src.dtype.is_float, Pass(problem, direction, isa), problem.weights
    require(
        floats or 4 * problem._largest_sum < 2**31, "Winograd works out four times each sum, which could overflow s32"
    )
    m = given._packing.stored[1] - 2 if given._packing else min((4, 2), key=lambda m: _cost(work, m))
    zero_point: Any = problem._quants.weights.zero_point
    is_padded = given._packing and given._packing.parameters[2:3] == (work.width,)  # as some saved weights are
    width = work.width if is_padded else fitted_width(isa, "floats", work.outputs)
    packed = _packed(given.shape, DataType.f32 if floats else DataType.s16, m, int(work.widen), width, zero_point)
    require(
        not given._packing or (m in _POINTS and given == packed),
        "the weights are packed for another problem or processor",
    )
    work.descs["weights"] = packed
    plan = _plan(work, m, width, "floats" if floats else "pairs")
    widest = Pass(problem, direction, chosen_isa())  # or narrower vectors would be next in line
    is_slower = max(_cost(work, m), _cost(widest, m)) >= _cost(widest, 0)
    if problem.algorithm == "auto" and given.format != "wino_fmt" and is_slower:
        raise Outranked("the direct algorithm is estimated to be faster", plan)
    return plan


def _plan(work: Pass, m: int, width: int, dot: str) -> Plan:
    problem, words = work.problem, work.inputs if dot == "floats" else ceil_div(work.inputs, 2)
    (axes, cycles), panels = _tiles(work, m), ceil_div(work.outputs, work.width)
    tile_panels = even_piece(panels, _TILE_CHANNELS // work.width)
    if tile_panels == panels:
        cycles = share_evenly(axes, cycles, 1, current().threads)
    patch = Patch(axes, cycles, round_up(words, work.isa.lanes))
    source, offset = image_of(problem, work.descs[work.source]), -problem._quants.src.zero_point  # type: ignore[operator]
    chain, bias = work.start_chain()
    fields = {
        "patch": patch.struct(
            work.kernel, image=source, dot=constant(dot), inputs=work.inputs, words=words, offset=offset
        ),
        "groups": 1,
        "outputs": work.outputs,
        "tile_panels": tile_panels,
        "width": width,
        "winograd": m,
        "chunk_words": _round_words(work, m),
    }
    return work.plan(fields | work.stage(work.add_post_ops(chain, list(post.named(problem.post_ops))), "weights", bias))


@implements(Reorder, "winograd_weights", 40)
def pack(problem: Reorder, direction: Direction, isa: Isa) -> Plan:
    src, dst = problem.src, problem.dst
    require(dst.format == "wino_fmt" and not src._packing, "it only packs ordinary weights into wino_fmt")
    require(not problem.quantized, "quantise the weights before packing them")
    assert dst._packing
    integers, parameters = dst.dtype is DataType.s16, dst._packing.parameters
    known = len(parameters) == 4 and parameters[0] in _POINTS and parameters[2] in _WIDTHS and dst.shape[2:] == (3, 3)
    require(
        known and dst.dtype in ("f32", "s16") and dst == _packed(dst.shape, dst.dtype, *parameters),
        "the packing is unknown",
    )
    m, widen, width, zero_point = parameters
    require(width % isa.lanes == 0, "the weights are packed for narrower vectors")
    require(not integers or src.dtype in ("s8", "u8"), f"integer Winograd needs s8 or u8 weights, not {src.dtype}")
    points = _POINTS[m]
    rows = [[p**k / prod(p - q for q in points if q != p) for k in range(3)] for p in points] + [[0, 0, 1]]
    kernel = Kernel("winograd_weights", isa, 4 * dst.size).fill(
        side=m + 2,
        type=type_code(dst.dtype),
        flip=widen,
        zero_point=zero_point,
        matrix=_INTEGER_MATRICES[m] if integers else rows,
        panels=dst._stored_shape[0],
        run=dst._stored_shape[3],
    )
    in_order = in_panels(dst.shape, 1, DataType.f32, width, bool(widen), "pairs" if integers else "floats")

    def run(tensors: Mapping[str, Tensor]) -> None:
        panels = allocate(in_order, "cpu")
        copy_into(panels, tensors["src"])
        kernel([panels._pointer, tensors["dst"]._pointer])

    return Plan({}, run)
