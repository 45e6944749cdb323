"""The path of every function in `ops`: view the inputs, find the plan, run it, answer in the caller's framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adapter.core import registry, streams
from adapter.core.config import choose_device, current
from adapter.core.memory import allocate_beside, layout_tag, on_stream_of, view
from adapter.core.primitive import Primitive, device_of, primitive
from adapter.core.problem import Direction, Problem, check, is_activation
from adapter.core.protocols import Framework
from adapter.core.shortcut import shortcut
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument, Unimplemented
from adapter.layout import FormatTag, MemoryDesc
from adapter.layout.tag import plain_tag


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    """How a function of `ops` states its problem."""

    build: Callable[..., Problem]  # (the inputs' descriptors by name, *options)
    results: tuple[str, ...] = ("dst",)


def call(
    operation: Operation, inputs: dict[str, Any], options: tuple[Any, ...], engine: str | None, out: Any, layout: object
) -> Any:
    """Run an operation on `inputs`, the first of which decides the framework and layout of the result."""
    first = next(iter(inputs.values()))
    is_simple = type(first) is np.ndarray and len(inputs) == 1 and out is None
    usual = shortcut(first, operation, engine, layout, *options) if is_simple else None
    if usual and (result := usual.take(first)) is not None:
        return result
    tag = layout_tag(layout)
    framework = None if type(first) is Tensor else registry.framework_for(type(first))
    if framework is not None:
        tag = tag or framework.layout(first)
    tensors = _view_all(inputs, tag)
    planned = _find(operation, tensors, options, Direction.forward_inference, engine)
    for name, tensor in tensors.items():
        if tensor._quant and tensor is not inputs[name] and not planned.problem.honours(name, tensor._quant):
            raise InvalidArgument(f"{name} has a scale and zero point that this would ignore: convert it to f32 first")
    results: Sequence[Any]
    if (
        framework
        and any(map(framework.tracks, inputs.values()))
        and planned._declared[operation.results[0]].dtype.is_float
    ):
        check(out is None, "out cannot be used where a gradient is recorded")
        planned = _find(operation, tensors, options, Direction.forward_training, engine)
        results = _differentiate(framework, planned, operation, inputs, tag)
    else:
        results = _run(planned, tensors, operation.results, framework, first, tag, out)
        if usual:
            usual.learn(planned, tensors, results[0])
    return results[0] if len(results) == 1 else tuple(results)


def _view(name: str, value: Any, tag: FormatTag | None) -> Tensor:
    """The layout is for activations: not for one that declares its own, nor for a result of another rank."""
    if tag is None or type(value) is Tensor or not is_activation(name):
        return view(value)
    if name not in ("src", "src0") and registry.framework_for(type(value)).layout(value):
        return view(value)
    fits = name.startswith("src") or len(getattr(value, "shape", tag._order)) == tag.rank
    return view(value, tag if fits else None)


def _view_all(inputs: dict[str, Any], tag: FormatTag | None) -> dict[str, Tensor]:
    return {name: _view(name, value, tag) for name, value in inputs.items()}


def _find(
    operation: Operation, tensors: dict[str, Tensor], options: tuple[Any, ...], direction: Direction, engine: str | None
) -> Primitive:
    settings = current()
    device = choose_device(engine, settings, device_of(tensors))
    key = (operation, direction, device, settings.for_plans, tuple(tensors))
    descs = [tensor._desc for tensor in tensors.values()]
    try:
        return _planned(*key, *descs, *options)
    except TypeError:  # an option is a list or an array
        return _planned(*key, *descs, *map(_frozen, options))


def _frozen(option: Any) -> Any:
    if isinstance(option, np.ndarray):
        option = option.tolist()
    if isinstance(option, list) or type(option) is tuple:
        return tuple(map(_frozen, option))
    try:
        hash(option)
    except TypeError:
        raise InvalidArgument(f"{option!r} is not a valid option") from None
    return option


@registry.cached
def _planned(
    operation: Operation, direction: Direction, device: str, settings: object, names: tuple[str, ...], *rest: Any
) -> Primitive:
    problem = operation.build(dict(zip(names, rest, strict=False)), *rest[len(names) :])
    planned = primitive(problem, direction if direction in problem.directions else Direction.forward_inference, device)
    for name in planned.inputs:
        check(name in names, f"{name} is missing")
    return planned


@registry.cached
def _framework_array(desc: MemoryDesc, tag: FormatTag | None) -> tuple[Any, ...]:
    """The layout and shape of a result, and the memory order that spares it a reorder."""
    tag = tag if tag and tag.rank == desc.ndim else plain_tag(desc.ndim)
    check(tag.is_plain, f"layout {tag} is blocked: wrap the input with adapter.as_tensor instead")
    keeps = desc.format.is_plain and desc.format._order != tag._order
    order = tuple(tag._order.index(axis) for axis in desc.format._order) if keeps else None
    return tag, tuple(desc.shape[axis] for axis in tag._order), order


def _run(
    planned: Primitive,
    tensors: dict[str, Tensor],
    names: Sequence[str],
    framework: Framework | None,
    like: Any,
    layout: FormatTag | None,
    out: Any = None,
) -> list[Any]:
    """Add the outputs to `tensors`, run, and return those in `names`."""
    first = next(iter(tensors.values()))
    if first._stream and framework and not framework._has_own_streams and not streams.passed():
        with on_stream_of(first):  # so that the results belong to that stream too
            return _run(planned, tensors, names, framework, like, layout, out)
    results, tags = {}, {}
    if out is not None:
        results[names[0]], tensors[names[0]] = out, _view(names[0], out, layout)
        planned._check({names[0]: tensors[names[0]]})
        device_of(tensors)
    for name in planned.outputs:
        desc = planned._descs[name]
        if name in results:
            continue
        if name not in names:
            tensors[name] = allocate_beside(first, desc, planned.engine)
            continue
        tag = layout if layout and is_activation(name) else None
        if framework is None or desc.dtype == "bin":
            desc = desc.replace(format=tag) if tag and tag.rank == desc.ndim else desc
            results[name] = tensors[name] = allocate_beside(first, desc, first._engine)
        else:
            declared = planned._declared[name]
            tags[name], shape, order = _framework_array(declared, tag)
            results[name] = framework.allocate(shape, declared.dtype, first._engine, order)
            tensors[name] = view(results[name], tags[name])
    planned._execute(tensors if out is None else planned._separate(tensors, [names[0]], "out"))
    quant = tensors[names[0]]._quant = planned.problem.result_quant(first._quant)
    if framework is not None:
        for name, tag in tags.items():
            results[name] = framework.deliver(results[name], tag, quant if name == "dst" else None, like)
    return [results[name] for name in names]


@registry.cached
def _backward_steps(forward: Primitive, needed: tuple[str, ...], settings: object) -> list[Primitive]:
    problem = forward.problem
    ways = (way for way in problem.directions if not way.is_forward and problem.arguments(way)[1].keys() & needed)
    return [primitive(problem, way, forward.engine) for way in ways]


def _differentiate(
    framework: Framework, planned: Primitive, operation: Operation, inputs: dict[str, Any], tag: FormatTag | None
) -> tuple[Any, ...]:
    recorded = {name: value for name, value in inputs.items() if framework.takes(type(value))}
    needed = tuple(f"diff_{name}" for name, value in recorded.items() if framework.tracks(value))
    kept: dict[str, Any] = {name: value for name, value in inputs.items() if name not in recorded}
    names = tuple(inputs)

    def forward(values: Sequence[Any]) -> tuple[Any, ...]:
        given = kept | dict(zip(recorded, values, strict=True))
        tensors = _view_all({name: given[name] for name in names}, tag)
        results = _run(planned, tensors, operation.results, framework, values[0], tag)
        kept.update({name: tensors[name] for name in planned.outputs if name not in operation.results})
        return tuple(results)

    def backward(values: Sequence[Any], outputs: Sequence[Any], gradients: Sequence[Any]) -> tuple[Any, ...]:
        known = kept | dict(zip(saved_names, (*values, *outputs), strict=True))
        known |= {f"diff_{name}": value for name, value in zip(operation.results, gradients, strict=True)}
        found: dict[str, Any] = {}
        for step in _backward_steps(planned, needed, current().for_plans):
            tensors = _view_all({name: known[name] for name in step.inputs}, tag)
            step._check(tensors)
            wanted = [name for name in step.outputs if name in needed]
            found |= zip(wanted, _run(step, tensors, wanted, framework, values[0], tag), strict=True)
        if missing := [name.removeprefix("diff_") for name in needed if name not in found]:
            raise Unimplemented(f"{planned.problem} has no gradient for {', '.join(missing)}")
        return tuple(found.get(f"diff_{name}") for name in input_names)

    input_names = tuple(recorded)
    saved_names = (*input_names, *operation.results)
    return framework.differentiate(forward, backward, list(recorded.values()))
