"""The gradient of a plain matrix of weights, as a forward product whose inputs are the rows of the batch."""

from __future__ import annotations

from adapter.core.primitive import primitive
from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.core.reorder import Reorder
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, image, native_descs
from adapter.engines.cpu.convolution import direct, direct_dot
from adapter.engines.cpu.library import Isa, Run, chosen_isa, implements, renamed, with_scratch
from adapter.engines.cpu.tiling import round_up
from adapter.engines.cpu.weighted import Pass, matrix_steps
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.weighted import Weighted

_MOST_ROWS = 4096  # which one thread sums
_FORWARD = Direction.forward_inference


@implements(Weighted, "unpacked", 63, [Direction.backward_weights])
def unpacked_gradient(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """It copies both activations, where the direct algorithm would copy the result, out of its panels."""
    input_step, _ = matrix_steps(problem, problem._transposed)
    descs, weights = native_descs(problem, direction), problem.weights
    are_rows = all(image(descs[name])["block"] == descs[name].shape[1] for name in ("src", "diff_dst"))
    require(are_rows, "it needs the channels last")
    rows = problem.src.size // problem.src.shape[1]
    require(0 < rows <= _MOST_ROWS, f"it takes 1 to {_MOST_ROWS} rows")
    along, down = ("src", "diff_dst") if input_step == 1 else ("diff_dst", "src")
    lines, columns = (MemoryDesc((descs[name].shape[1], rows), descs[name].dtype, "ba") for name in (down, along))

    product = _product(lines, columns, round_up(rows, 2), weights.dtype)  # the copies end in zeros
    in_pairs = direct_dot(Pass(product, _FORWARD, isa)) == "bf16_pairs"
    inner = direct(product if in_pairs else _product(lines, columns, rows, weights.dtype), _FORWARD, isa)
    steps = [
        _copy(down, lines, "lines", lines.replace(format="aB2b" if in_pairs else "ab")),
        _copy(along, columns, "columns", inner.descs["weights"].replace(shape=columns.shape)),
        renamed(inner.run, src="lines", weights="columns", dst="diff_weights"),
    ]
    if problem.bias:
        descs["diff_bias"] = MemoryDesc(problem.bias.shape, DataType.f32)
        steps.append(pieces.sums(isa, Chain(descs), "diff_dst", ["diff_bias"]))
    plan = Plan(descs, with_scratch(steps, lines=inner.descs["src"].nbytes, columns=inner.descs["weights"].nbytes))
    if lines.size + columns.size > 2 * weights.size:
        raise Outranked("with so many rows, the weights are less to copy", lambda: plan)
    if columns.shape[0] < chosen_isa().lanes < rows:
        raise Outranked("the matrix's lines are too short for its vectors", lambda: plan)
    return plan


def _product(lines: MemoryDesc, columns: MemoryDesc, rows: int, dtype: DataType) -> InnerProduct:
    weights = MemoryDesc((columns.shape[0], rows), columns.dtype, "any")
    return InnerProduct(MemoryDesc((lines.shape[0], rows), lines.dtype), weights, dtype=dtype)


def _copy(source: str, src: MemoryDesc, target: str, dst: MemoryDesc) -> Run:
    return renamed(primitive(Reorder(src, dst), engine="cpu", impl="tiled")._run, src=source, dst=target)
