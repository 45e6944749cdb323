"""Integer convolutions whose sums could overflow s32: a part of the input channels at a time, joined in f64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from adapter.core.arrays import host_array
from adapter.core.primitive import Primitive
from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan, require
from adapter.core.tensor import Tensor
from adapter.engines.cpu.convolution import direct
from adapter.engines.cpu.large_bias import bare_sums
from adapter.engines.cpu.library import Isa, implements
from adapter.engines.cpu.tiling import even_piece
from adapter.engines.reference.convolution import from_sums
from adapter.engines.reference.definition import plain, store
from adapter.layout import MemoryDesc
from adapter.primitives.weighted import Weighted


def _channels(tensor: Tensor, first: int, count: int) -> Tensor:
    """A view of some of a tensor of bytes."""
    (lead, _, *window), strides = tensor.shape, tensor.desc.strides or ()
    return tensor._as(MemoryDesc((lead, count, *window), tensor.dtype, strides=strides), first * strides[1])


def _sums_of_part(problem: Any, channels: int, direction: Direction, isa: Isa) -> Primitive:
    src, weights = (
        MemoryDesc((desc.shape[0], channels, *desc.shape[2:]), desc.dtype, "any")
        for desc in (problem.src, problem.weights)
    )
    part = bare_sums(problem, src=src, weights=weights)
    return Primitive(part, direction, "cpu", f"direct:{isa.name}", direct(part, direction, isa))


@implements(Weighted, "parts", 40, FORWARD)
def in_parts(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Each result has tens of thousands of terms, so NumPy's time for its scale and post-ops does not count."""
    require(problem.src.dtype.is_integer and problem._largest_sum >= 2**31, "its sums fit in s32")
    channels = problem.src.shape[1]
    most = (2**31 - 1) * channels // problem._largest_sum
    require(problem.groups == 1 and most, "it needs groups=1, and a window whose sum fits in s32")
    size = even_piece(channels, most, 4 if most >= 4 else 1)
    parts = {
        first: _sums_of_part(problem, min(size, channels - first), direction, isa) for first in range(0, channels, size)
    }
    inputs, outputs = problem.arguments(direction)
    descs = {name: plain(desc) for name, desc in (inputs | outputs).items()}
    descs |= {name: inputs[name] for name in ("src", "weights") if inputs[name].strides}

    def run(tensors: Mapping[str, Tensor]) -> None:
        sums: Any = 0.0
        for first, part in parts.items():
            views = {name: _channels(tensors[name], first, part.descs["src"].shape[1]) for name in ("src", "weights")}
            sums = sums + part(**views)["dst"].numpy().astype(float)
        given = {name: host_array(tensors[name]).astype(float) for name in inputs.keys() - {"src", "weights"}}
        store(tensors["dst"], from_sums(problem, sums, given), outputs["dst"].dtype)

    return Plan(descs, run)
