"""Has Paddle list the operators of a layer, and run some of them again."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import paddle
from paddle.utils import flatten, map_structure

from adapter.core.protocols import require
from adapter.errors import Unimplemented

PLAIN = (type(None), bool, int, float, str)


@dataclass
class Trace:
    program: Any
    inputs: list[Any]
    parameters: list[tuple[str, Any, Any]]  # each one's name, tensor, and value in the program
    result: Any  # as the layer returned it
    outputs: list[Any]  # the values in that


def replica(item: Any, made: dict[int, Any]) -> Any:
    """A copy of a layer in evaluation mode. It shares tensors, and all else but layers and plain containers."""
    if id(item) in made:
        return made[id(item)]
    if isinstance(item, paddle.nn.Layer):
        made[id(item)] = layer = object.__new__(type(item))
        static = paddle.jit.dy2static.program_translator.StaticFunction  # it would run the original
        vars(layer).update(
            {name: replica(each, made) for name, each in vars(item).items() if not isinstance(each, static)}
        )
        vars(layer)["training"] = False
        return layer
    if isinstance(item, MethodType) and isinstance(item.__self__, paddle.nn.Layer):
        return MethodType(item.__func__, replica(item.__self__, made))
    if isinstance(item, dict | list):
        made[id(item)] = container = copy.copy(item)
        for key in list(item) if isinstance(item, dict) else range(len(item)):
            container[key] = replica(item[key], made)
        return container
    return tuple(replica(each, made) for each in item) if type(item) is tuple else item


def _state(layer: Any) -> list[Any]:
    """The attributes of a layer and its sublayers, and what their containers hold."""
    found: list[Any] = []
    for each in layer.sublayers(include_self=True):
        if str(type(each).forward.__module__).startswith(("paddle.nn.", "adapter.paddle.nn.")):
            continue  # these only put their options in a standard form
        for name, item in vars(each).items():
            if name != "_built":
                found += item.values() if isinstance(item, dict) else item if isinstance(item, list) else [item]
    return found


def _static(body: Callable[[list[Any]], Any], like: Sequence[Any]) -> Any:
    """The body is not rewritten, so it keeps Python's meaning, and a branch on a tensor's value raises."""
    specs = [paddle.static.InputSpec(each.shape, each.dtype, f"x{i}", True) for i, each in enumerate(like)]
    return paddle.jit.to_static(paddle.jit.not_to_static(body), input_spec=[specs], full_graph=True, backend=None)


def untraceable(error: Exception) -> str:
    return f"it cannot be traced ({type(error).__name__}: {' '.join(str(error).split())[:160]})"


def trace(layer: Any, arguments: tuple[Any, Any]) -> Trace:
    """`arguments` are the positional and keyword arguments of one call."""
    for name, each in layer.named_sublayers():
        require(not each._forward_pre_hooks and not each._forward_post_hooks, f"{name} has hooks")
    twin, seen = replica(layer, {}), dict[str, Any]()

    def body(values: list[Any]) -> None:
        stand_ins, before = iter(values), _state(twin)
        args, kwargs = map_structure(
            lambda each: next(stand_ins) if isinstance(each, paddle.Tensor) else each, arguments
        )
        try:
            seen["result"] = twin.forward(*args, **kwargs)
        except Exception as error:
            seen["error"] = untraceable(error)
        seen["inputs"], seen["is_changed"] = list(values), [*map(id, before)] != [*map(id, _state(twin))]

    with warnings.catch_warnings(action="ignore"):
        concrete = _static(
            body, [each for each in flatten(arguments) if isinstance(each, paddle.Tensor)]
        ).concrete_program
    if "error" in seen:
        raise Unimplemented(seen["error"])
    require(not seen["is_changed"], "its forward changes its attributes")
    leaves = flatten(seen["result"])
    require(all(isinstance(each, (*PLAIN, paddle.pir.Value)) for each in leaves), "it returns more than tensors")
    names = {id(tensor): name for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
    parameters = [
        (names.get(id(tensor), ""), tensor, value) for tensor, value in zip(*concrete.parameters, strict=True)
    ]
    outputs = [each for each in leaves if isinstance(each, paddle.pir.Value)]
    return Trace(concrete.main_program, seen["inputs"], parameters, seen["result"], outputs)


def as_function(operators: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., list[Any]]:
    """Part of a traced program, as a function of tensors."""

    def body(values: list[Any]) -> list[Any]:
        mapping, _block = paddle.pir.IrMapping(), paddle.static.default_main_program().global_block()
        for old, new in zip(inputs, values, strict=True):
            mapping.add(old, new)
        for operator in operators:
            operator.clone(mapping, paddle.pir.CloneOptions(False, True, True))
        return [mapping.look_up(value) for value in outputs]

    function = _static(body, inputs)

    def run(*tensors: Any) -> list[Any]:
        with paddle.no_grad():
            return list(flatten(function(list(tensors))))

    return run
