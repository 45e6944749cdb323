"""What the planners share whose kernels convolve float nchw where it lies, with pixels in the lanes."""

from __future__ import annotations

from math import inf

from adapter.core.problem import Descs, is_activation
from adapter.core.protocols import require
from adapter.engines.cpu.chain import image
from adapter.engines.cpu.library import Isa
from adapter.engines.cpu.weighted import Pass, only_adds_and_clamps, require_direct, require_unfused
from adapter.layout import DataType
from adapter.primitives import post
from adapter.primitives.weighted import Weighted


def require_planes(problem: Weighted, descs: Descs, isa: Isa) -> None:
    require(isa.lanes >= 8, "it needs masked loads")
    require_direct(problem)
    activations = [desc for name, desc in descs.items() if is_activation(name)]
    are_planes = all(desc.dtype is DataType.f32 and image(desc)["block"] == 1 for desc in activations)
    require(are_planes and problem.src.ndim > 2, "it needs f32 activations whose channels come before their pixels")


def ending(work: Pass) -> dict[str, float]:
    """A `struct planar_ending`."""
    require_unfused(work.problem)
    chain, bias = work.start_chain()
    work.add_post_ops(chain, list(post.named(work.problem.post_ops)))
    require(only_adds_and_clamps(chain), "it fuses only a sum and then a clamp")
    fields = {"weights": chain.index("weights"), "bias": chain.index(bias) if bias else 0, "low": -inf, "high": inf}
    for step in chain.steps:
        values = [each["value"] for each in step["parameters"]]
        if step["operand"]:
            fields |= {"residual": chain.index(step["operand"]), "scale": values[1]}
        else:
            fields["low"], fields["high"] = values
    return fields
