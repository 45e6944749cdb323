"""Convolution, deconvolution and inner product in every direction, each stated as implicit GEMMs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from adapter.core.problem import FORWARD, Descs, Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cuda import gemm
from adapter.engines.cuda.chain import Chain, Operand, by_channel, operand
from adapter.engines.cuda.chain_launch import sums
from adapter.engines.cuda.formats import native, native_descs, strides_of
from adapter.engines.cuda.launch import Step, implements, plan
from adapter.engines.cuda.phases import are_joined, each_phase, joined_phases
from adapter.engines.cuda.product import Factor, Product, Run
from adapter.engines.cuda.weighted import Results, as_signs, epilogue, walks
from adapter.engines.cuda.winograd import Winograd
from adapter.layout import DataType, MemoryDesc
from adapter.layout.tag import channels_last_tag, plain_tag, spell
from adapter.primitives.convolution import Convolution, Deconvolution
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

_REPACKING_PIXELS = 1024  # of the results, which repay a launch that reorders the weights
_Multiply = Callable[[Product, Chain, Operand], list[Step]]


def _weights_desc(problem: Weighted, widen: bool, needs_channels_last: bool) -> MemoryDesc:
    """Any order of axes that keeps the window whole is read as it is. Otherwise, the outputs are innermost,
    but for integers the inputs, since tensor cores cannot transpose bytes."""
    desc, rank = problem.weights, problem.weights.ndim
    if isinstance(problem, InnerProduct):  # a matrix, whose rows are in the order of the source's
        if rank == 2 and desc.format.is_plain:
            return desc
        return desc.replace(format=native(problem.src).format)
    window = tuple(range(rank - len(problem._axes), rank))
    if desc.format.is_plain:
        rest = desc.format._order[desc.format._order.index(window[0]) :]
        if rest[: len(window)] == window and not (needs_channels_last and rest == window):
            return desc
    narrow, wide = tuple(range(window[0] - 1)), (window[0] - 1,)
    depth, columns = (narrow, wide) if widen and desc.shape[wide[0]] > 1 else (wide, narrow)
    order = (
        (*columns, *window, *depth)
        if desc.dtype.is_integer and desc.shape[wide[0]] > 1
        else (*window, *depth, *columns)
    )
    return desc.replace(format=spell(plain_tag(rank), order))


class _Strides(NamedTuple):
    group: int
    narrow: int
    wide: int
    window: tuple[int, ...]


class _Pass:
    """The descriptors and sizes of one direction. An inner product's window is folded into its channels."""

    def __init__(self, problem: Weighted, direction: Direction) -> None:
        self.problem, self.widen = problem, problem._transposed == direction.is_forward
        self.axes: Sequence[Axis] = () if isinstance(problem, InnerProduct) else problem._axes
        self.weights = "diff_weights" if direction is Direction.backward_weights else "weights"
        self.wanted = {name: as_signs(desc) for name, desc in native_descs(problem, direction).items()}
        read = self.wanted.keys() & problem.arguments(direction)[0].keys() & {"src", "diff_dst"}
        self.wanted |= {name: self._for_tensor_cores(self.wanted[name]) for name in read}
        widens = self.widen and self.weights == "weights"
        self.joins_phases = widens and are_joined(self.axes, problem.groups, problem._weights_shape[1])
        if self.joins_phases:
            self.wanted["weights"] = problem.weights.replace(format=channels_last_tag(problem.weights.ndim))
        else:
            self.wanted[self.weights] = _weights_desc(problem, widens, self._crosses_taps(self.wanted[min(read)]))
        self.descs: Descs = dict(self.wanted)
        if isinstance(problem, InnerProduct) and problem.src.ndim > 2:
            depth = problem.weights.size // problem.weights.shape[0]
            for name in self.descs.keys() & {"src", "diff_src", self.weights}:
                self.descs[name] = MemoryDesc((self.descs[name].shape[0], depth), self.descs[name].dtype)
        weights, groups = self.descs[self.weights], problem.groups
        strides, lead = strides_of(weights), weights.ndim - len(self.axes)
        self.narrow, self.wide = problem._weights_shape[0] // groups, weights.shape[lead - 1]  # channels of a group
        group = strides[0] if lead == 3 else strides[0] * self.narrow
        if self.axes and all(a.kernel == a.stride == 1 and a.out == a.size and not a.before for a in self.axes):
            pixels = prod(axis.size for axis in self.axes)
            self.axes = [Axis(pixels, pixels, 1)]  # so that a pack may span rows
        self.strides = _Strides(group, strides[lead - 2], strides[lead - 1], self.spatial(strides))

    def _for_tensor_cores(self, desc: MemoryDesc) -> MemoryDesc:
        """Planes under a window come an element at a time, which takes longer than putting their channels last."""
        channels, overlap = desc.shape[1] // self.problem.groups, prod(a.kernel / a.stride for a in self.axes)
        is_slow = desc.dtype.bits < 32 and overlap > 1 and channels * desc.dtype.bits % 64 == 0 and channels >= 16
        return desc.replace(format=channels_last_tag(desc.ndim)) if is_slow else desc

    def _crosses_taps(self, source: MemoryDesc) -> bool:
        """Whether many tiles would each take oihw weights an element at a time, to follow the source's channels."""
        (narrow, wide, *window), pixels = self.problem._weights_shape, source.shape[0] * prod(a.out for a in self.axes)
        is_deep = min(narrow // self.problem.groups, wide) >= 16 and prod(window) > 1
        return bool(self.axes) and is_deep and strides_of(source)[1] == 1 and pixels >= _REPACKING_PIXELS

    def spatial(self, strides: Sequence[int]) -> tuple[int, ...]:
        return tuple(strides[len(strides) - len(self.axes) :])

    def factor(self, name: str, quant: str) -> Factor:
        return Factor(name, self.descs[name].dtype, getattr(self.problem._quants, quant).zero_point)

    def steps(self, source: str, multiply: _Multiply, chain: Chain, target: Operand) -> list[Step]:
        """From the source through the weights to the other side."""
        problem, weights, strides = self.problem, self.strides, strides_of(self.descs[source])
        (image, channel, *_), spatial = strides, self.spatial(strides)
        sides = [(self.wide, weights.wide), (self.narrow, weights.narrow)]
        (inputs, input_stride), (outputs, output_stride) = sides[::-1] if self.widen else sides
        whole = Product(
            self.factor(source, "src"),
            self.factor("weights", "weights"),
            rows=Run(problem.src.shape[0], image),
            depth=Run(inputs, channel, input_stride),
            columns=Run(outputs, 0, output_stride),
            groups=Run(problem.groups, channel * inputs, weights.group),
            overflows=problem.src.dtype.is_integer and problem._largest_sum >= 2**31,
        )
        strided = self.axes, spatial, weights.window
        if not self.widen:
            return multiply(replace(whole, walks=walks(*strided)), chain, target)
        if self.joins_phases:
            return joined_phases(whole, *strided, chain, target)
        return [step for each in each_phase(whole, *strided) for step in multiply(each, chain, target)]


def _through_weights(work: _Pass, direction: Direction, multiply: _Multiply) -> Plan:
    problem = work.problem
    if direction.is_forward:
        before, chain, target, after = epilogue(problem, work.descs)
    else:
        before, chain, after = [], Chain(), []
        target = Results(work.descs, work.wide if work.widen else work.narrow).image("diff_src")
    steps = work.steps("src" if direction.is_forward else "diff_dst", multiply, chain, target)
    return plan(work.wanted, [*before, *steps, *after])


def _weight_gradient(work: _Pass, multiply: _Multiply) -> Plan:
    """A convolution of the wide side by the narrow one, in which the batch and the channels change places."""
    problem = work.problem
    names = ("diff_dst", "src") if problem._transposed else ("src", "diff_dst")
    wide, narrow = (strides_of(work.descs[name]) for name in names)
    swapped = [a._replace(out=a.kernel, kernel=a.out, stride=a.dilation, dilation=a.stride) for a in work.axes]
    gradient = Product(
        work.factor(names[0], "src"),
        work.factor(names[1], "src"),
        rows=Run(work.wide, wide[1]),
        depth=Run(problem.src.shape[0], wide[0], narrow[0]),
        columns=Run(work.narrow, 0, narrow[1]),
        groups=Run(problem.groups, wide[1] * work.wide, narrow[1] * work.narrow),
        walks=walks(swapped, work.spatial(wide), work.spatial(narrow)),
    )
    weights = work.strides
    strides = (weights.wide, weights.group, weights.narrow, (0, *weights.window)[-1], 0)
    steps = multiply(gradient, Chain(), Operand("diff_weights", problem.weights.dtype, strides))
    if problem.bias:
        dst = work.descs["diff_dst"]
        bias = by_channel("diff_bias", work.descs["diff_bias"], dst.ndim)
        steps += sums(Chain.of(operand("diff_dst", dst)), dst.shape, bias)
    return plan(work.wanted, steps)


def _planned(problem: Weighted, direction: Direction, multiply: _Multiply) -> Plan:
    if direction is Direction.backward_weights:
        return _weight_gradient(_Pass(problem, direction), multiply)
    require(problem.weights.format != "wino_fmt", "wino_fmt is for the CPU: pass plain weights")
    require(problem.algorithm != "winograd" or not problem._winograd_refusal, str(problem._winograd_refusal))
    return _through_weights(_Pass(problem, direction), direction, multiply)


def by_gemm(problem: Weighted, direction: Direction) -> Plan:
    return _planned(problem, direction, gemm.multiply)


def by_winograd(problem: Weighted, direction: Direction) -> Plan:
    require(problem.algorithm != "direct", "the algorithm is direct")
    require(not problem._winograd_refusal, str(problem._winograd_refusal))
    require(problem.src.size and problem._dst.size, "a tensor is empty")

    def planned(must_pay: bool) -> Plan:
        def multiply(product: Product, chain: Chain, target: Operand) -> list[Step]:
            require(product.source.dtype is product.weights.dtype is DataType.f32, "what it multiplies is not all f32")
            method = Winograd(product, direction is Direction.backward_weights)
            if must_pay and not method.pays():
                reason = "the direct product is estimated to be faster, or one image would need too much scratch"
                raise Outranked(reason, lambda: planned(must_pay=False))
            return method.steps(chain, target)

        return _planned(problem, direction, multiply)

    return planned(must_pay=problem.algorithm == "auto")


_EVERY_WAY = (*FORWARD, Direction.backward_data, Direction.backward_weights)
for _problem in (Convolution, Deconvolution, InnerProduct):
    if _problem is not InnerProduct:
        implements(_problem, "winograd", 60, _EVERY_WAY)(by_winograd)
    implements(_problem, "gemm", 50, _EVERY_WAY)(by_gemm)
