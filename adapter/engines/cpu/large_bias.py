"""An s32 bias so large that a kernel's sum could wrap. A quantiser saturates one so, for a channel of tiny weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from adapter.core.config import config
from adapter.core.memory import allocate
from adapter.core.primitive import copy_into, primitive
from adapter.core.quant import Quant
from adapter.core.tensor import Tensor
from adapter.engines.cpu.library import Isa, Run, largest_magnitude
from adapter.engines.reference.convolution import from_sums
from adapter.engines.reference.definition import plain, store
from adapter.layout import DataType
from adapter.primitives.weighted import Weighted


def bare_sums(problem: Any, **changes: Any) -> Any:
    """The problem whose result is this one's s32 sums, without their bias."""
    quant = {name: Quant(1.0, getattr(problem._quants, name).zero_point) for name in ("src", "weights")}
    return replace(problem, bias=None, post_ops=(), dtype=DataType.s32, quant=quant, **changes)


def _join_in_f64(problem: Weighted, isa: Isa, tensors: Mapping[str, Tensor]) -> None:
    with config(isa=isa.name):  # nothing unpacks Winograd's weights, so they need the same kernel again
        step = primitive(
            bare_sums(problem), engine="cpu", impl="winograd" if tensors["weights"].desc._packing else None
        )
    dst = tensors["dst"]
    sums, result = allocate(step.descs["dst"], "cpu"), allocate(plain(dst.desc), "cpu")
    step._execute({"src": tensors["src"], "weights": tensors["weights"], "dst": sums})
    given = {name: tensors[name].numpy().astype(float) for name in tensors.keys() - {"src", "weights", "dst"}}
    store(result, from_sums(problem, sums.numpy().astype(float), given), dst.dtype)
    copy_into(dst, result)


def unless_bias_is_large(problem: Weighted, isa: Isa, run: Run) -> Run:
    if not (problem.bias and problem.bias.dtype is DataType.s32):
        return run
    channels, room = problem.bias.size, 2**31 - 1 - problem._largest_sum

    def choose(tensors: Mapping[str, Tensor], usual: Callable[[], None]) -> None:
        if largest_magnitude(tensors["bias"]._pointer, channels) <= room:
            usual()
        else:
            _join_in_f64(problem, isa, tensors)

    def checked(tensors: Mapping[str, Tensor]) -> None:
        choose(tensors, partial(run, tensors))

    def bind(tensors: Mapping[str, Tensor]) -> Callable[[], None]:
        unowned = {name: Tensor(each.desc, each._pointer, None, True, "cpu") for name, each in tensors.items()}
        return partial(choose, unowned, vars(run)["bind"](tensors))

    vars(checked)["bind"] = bind
    return checked
