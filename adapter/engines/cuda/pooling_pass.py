"""One direction of a pooling problem, as its kernels see it: the tensors are (outer, depth, height, width, inner)."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Descs, Direction
from adapter.core.protocols import require
from adapter.engines.cuda.formats import is_planar, native
from adapter.engines.cuda.launch import Launch
from adapter.engines.cuda.sources import Fields, constant
from adapter.engines.cuda.threads import blocks_for, ceil_div, divisor, lanes_for
from adapter.layout import DataType, MemoryDesc
from adapter.layout.tag import channels_blocked_tag
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import in_three_dimensions


def _layout(src: MemoryDesc) -> tuple[MemoryDesc, int]:
    """The format to work in, and how many channels are adjacent in it. Whole blocks are read as they are."""
    block = src.format._blocks[0][1] if src.format.is_blocked else 0
    if block and src.format == channels_blocked_tag(src.ndim, block) and src.shape[1] % block == 0:
        return src, block
    return native(src), 1 if is_planar(src) else src.shape[1]


def _kind(problem: Pooling) -> str:
    if problem.algorithm == "avg_include_padding":
        is_cut = any((a.out - 1) * a.stride + a.reach > a.before + a.size + a.after for a in problem._axes)
        return "mean_of_padded" if is_cut and not problem.divide_by_kernel else "mean_of_kernel"
    return "maximum" if problem.algorithm == "max" else "mean_of_valid"


def _real(problem: Pooling) -> str:
    """An integer mean is exact in f32 while its sum is so small that no rounding can bring it to a tie."""
    dtype, taps = problem.src.dtype, 1 if problem.algorithm == "max" else prod(axis.kernel for axis in problem._axes)
    return "double" if dtype.is_integer and taps * (abs(problem.zero_point) + 2**dtype.bits) >= 2**22 else "float"


class Pass:
    def __init__(self, problem: Pooling, direction: Direction) -> None:
        self.problem, self.is_forward = problem, direction.is_forward
        (src, self.inner), self.axes = _layout(problem.src), in_three_dimensions(problem._axes)
        longest = max(axis.size + axis.before + axis.after + axis.reach + axis.stride for axis in self.axes)
        require(longest < 2**31, "an axis with its padding, window and stride is past the limit of 2**31 - 1")
        inputs, outputs = problem.arguments(direction)
        self.descs: Descs = {
            key: desc.replace(format=src.format) if desc.ndim == src.ndim else desc
            for key, desc in (inputs | outputs).items()
        }
        self.names = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
        winners = "indices" if problem.return_indices else "workspace"
        self.winners = winners if problem.algorithm == "max" and winners in self.descs else None
        self.dtype, self.winner_type = src.dtype, self.descs[winners].dtype if self.winners else DataType.u8
        self.outer, self.plane = prod(src.shape[:2]) // self.inner, prod(src.shape[2:])
        self.channels = lanes_for([self.dtype, self.winner_type], self.inner, 8)  # the most that a thread may take
        self.overlap = prod(ceil_div(axis.kernel, axis.stride) for axis in self.axes[1:])  # windows over an input
        self.real = _real(problem)
        self.written = [axis.out if direction.is_forward else axis.size for axis in self.axes]

    def launch(
        self, kernel: str, threads: int, form: Fields, shared_bytes: int = 0, resident: int = 2, **fields: object
    ) -> Launch:
        """`kernel` lacks its direction. Each thread has one of `count` tasks, and `channels` channels, by default."""
        problem, codes = self.problem, (0, 0, *self.problem._code[0])[-3:] if self.winners else (0, 0, 0)
        shared = {"type": constant(self.dtype), "kind": constant(_kind(problem)), "channels": self.channels}
        shared |= {"records": bool(self.winners), "winner_type": constant(self.winner_type)}
        shared |= {"is_adaptive": problem.output_size is not None, "has_depth": len(problem._axes) == 3}
        shared["is_dilated"] = any(axis.dilation > 1 for axis in self.axes)
        form = shared | {"is_planar": self.inner == 1} | form
        plan: Fields = {"zero_point": problem.zero_point, "count": threads, "inner": self.inner}
        plan["row_code"] = divisor(codes[1] or self.axes[2].reach)
        plan["packs"] = divisor(self.inner // form["channels"])
        plan["axes"] = [
            (
                a.size,
                a.out,
                a.kernel,
                a.dilation,
                a.before,
                a.after,
                code % 2**32,
                *map(divisor, (a.stride, a.size, a.out)),
            )
            for a, code in zip(self.axes, codes, strict=True)
        ]
        kernel += "forward" if self.is_forward else "backward"
        return Launch(
            kernel,
            blocks_for(threads),
            [*self.names, self.winners],
            form,
            plan | fields,
            self.real,
            shared_bytes=shared_bytes,
            resident=resident,
        )
