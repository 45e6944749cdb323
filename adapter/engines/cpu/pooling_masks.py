"""What the kernels over pooling_masks.h can take."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Descs, Direction
from adapter.core.protocols import require
from adapter.engines.cpu.library import Isa
from adapter.engines.cpu.pooling import descs_in, operation_of
from adapter.engines.cpu.tiling import channel_block
from adapter.layout import DataType
from adapter.primitives.pooling import Pooling

LANES = 16
_MOST_TAPS = 255  # of one window, which f32 sums and a byte counts


def masked_planes(problem: Pooling, direction: Direction, isa: Isa) -> Descs:
    """Its arguments, if the problem suits them."""
    (tag, block), operation = channel_block(problem.src, isa.lanes), operation_of(problem, direction)
    require(isa.lanes == LANES, "it needs AVX-512's masks and permutes")
    require(block == 1, "the channels are innermost")
    require(problem.src.dtype.is_float, "it takes floats")
    require(operation != "max_record", "it records no winners")
    require(operation != "max_backward" or problem._code[1] is DataType.u8, "the winners are not recorded in bytes")
    require(prod(axis.kernel for axis in problem._axes) <= _MOST_TAPS, "its windows are too large to list")
    return descs_in(problem, direction, tag)
