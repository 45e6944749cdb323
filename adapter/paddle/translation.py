"""Turns a traced Paddle program into a graph. Operators that no primitive takes run in Paddle, between the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import paddle

from adapter.core.memory import view
from adapter.core.protocols import require
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument, Unimplemented
from adapter.graph import Graph, Value
from adapter.layout import DataType, MemoryDesc, to_data_type
from adapter.paddle.operators import OPERATORS, Call
from adapter.paddle.tracing import Trace, as_function

Key = tuple[int, int]


def _key(value: Any) -> Key:
    return value.get_defining_op().id(), value.index()


def _name(operator: Any) -> str:
    return str(operator.name().removeprefix("pd_op."))


def _is_fixed(value: Any) -> bool:
    return bool(value.initialized() and value.is_dense_tensor_type() and min(value.shape, default=0) >= 0)


def _numpy_type(value: Any) -> Any:
    return np.dtype(paddle.base.data_feeder.convert_dtype(value.dtype))


def is_native(value: Any) -> bool:
    """A graph carries tensors of other types, such as int64 and bool, as their bytes."""
    return to_data_type(value.dtype) is not DataType.undef


def carrier(value: Any) -> MemoryDesc:
    if is_native(value):
        return MemoryDesc(value.shape, value.dtype)
    return MemoryDesc((prod(value.shape) * _numpy_type(value).itemsize,), DataType.u8)


def to_carrier(tensor: Any) -> Any:
    return tensor if is_native(tensor) else tensor.numpy().reshape(-1).view(np.uint8)


def from_carrier(tensor: Tensor, value: Any, place: Any) -> Any:
    if is_native(value):
        return tensor.to("paddle", copy=True).to(place)
    return paddle.to_tensor(tensor.numpy().view(_numpy_type(value)).reshape(value.shape), place=place)


class Translation:
    """An operator left to Paddle becomes a step once its result is needed, with all like it that it reads."""

    def __init__(self, trace: Trace, place: Any) -> None:
        self.graph, self._place = Graph(), place
        self._values = {_key(value): self._input(i, value) for i, value in enumerate(trace.inputs)}
        self._parameters = {_key(value): (name, tensor) for name, tensor, value in trace.parameters}
        self._operators = {operator.id(): operator for operator in trace.program.global_block().ops}
        self._reasons: dict[int, str] = {}
        self._labels: Counter[str] = Counter()
        for operator in self._operators.values():
            try:
                self._translate(operator)
            except (InvalidArgument, Unimplemented) as refusal:
                is_literal = (
                    _name(operator) == "assign_value_" and _key(operator.operand_source(0)) not in self._parameters
                )
                changes = (_name(operator).endswith("_") and not is_literal) or not operator.num_results()
                require(not changes, f"{_name(operator)} changes a tensor in place")
                self._reasons[operator.id()] = str(refusal)
        require(len(self._labels), "; ".join(self._why(self._operators)) or "it computes nothing")
        require(all(map(_is_fixed, trace.outputs)), "the shape of its result depends on the data")
        self.outputs = [self._value(value) for value in trace.outputs]

    def _input(self, index: int, value: Any) -> Value:
        return self.graph.input(str(index), (desc := carrier(value)).shape, desc.dtype)

    def _translate(self, operator: Any) -> None:
        name, operands = _name(operator), operator.operands_source()
        if name in ("data", "full", "full_int_array") or name.startswith("builtin."):
            return
        require(name in OPERATORS, "no primitive does it")
        results = [operator.result(0)]
        if not results[0].is_dense_tensor_type():  # a list, which the next operator takes apart
            results = results[0].first_use().owner().results()
        require(all(map(_is_fixed, results)), "the shape of its result depends on the data")
        shapes = [tuple(result.shape) for result in results]
        tensor, number = (lambda i: self._operand(operands[i])), (lambda i: _literal(operands[i]))
        made = OPERATORS[name](Call(self.graph, name, self._label(operator), operator.attrs(), shapes, tensor, number))
        values = made if isinstance(made, list) else [made]
        require([value.desc for value in values] == [*map(carrier, results)], "Paddle gives it another shape or type")
        self._values |= zip(map(_key, results), values, strict=True)
        self._labels[self._label(operator).partition("#")[0]] += 1

    def _label(self, operator: Any) -> str:
        """The layer whose weights it reads, or else its own name. int8 ranges are found by it, so no two are alike."""
        keys = [_key(value) for value in operator.operands_source() if value.initialized()]
        layers = [self._parameters[key][0].rpartition(".")[0] for key in keys if key in self._parameters]
        label = next(filter(None, layers), _name(operator))
        return f"{label}#{self._labels[label] + 1}" if self._labels[label] else label

    def _operand(self, value: Any) -> Any:
        if not value.initialized():
            return None
        if _name(source := value.get_defining_op()) == "builtin.combine":
            return [self._operand(each) for each in source.operands_source()]
        require(_is_fixed(value), "the shape of its input depends on the data")
        require(is_native(value), f"it works on {value.dtype}")
        return self._value(value)

    def _value(self, value: Any) -> Value:
        key = _key(value)
        if key in self._parameters and key not in self._values:
            self._values[key] = self.graph.constant(view(to_carrier(self._parameters[key][1])))
        elif key not in self._values:
            self._leave_to_paddle(value)
        return self._values[key]

    def _why(self, operators: Sequence[int] | dict[int, Any]) -> list[str]:
        reasons = (
            f"{_name(self._operators[each])}: {self._reasons[each]}" for each in operators if each in self._reasons
        )
        return list(dict.fromkeys(reasons))

    def _leave_to_paddle(self, result: Any) -> None:
        needed, inputs, waiting = set(), {}, [result]
        while waiting:
            key = _key(value := waiting.pop())
            if key in self._values or key in self._parameters:
                inputs[key] = value
            elif key[0] not in needed:
                needed.add(key[0])
                waiting += [each for each in self._operators[key[0]].operands_source() if each.initialized()]
        order = [each for each in self._operators if each in needed]
        operators, outputs = [self._operators[each] for each in order], {_key(result): result}
        for value in (
            value for operator in operators if operator.id() in self._reasons for value in operator.results()
        ):
            if _is_fixed(value) and any(user.id() not in needed for user in value.all_used_ops()):
                outputs[_key(value)] = value
        sources = [*inputs.values()]
        function = partial(_run, as_function(operators, sources, [*outputs.values()]), sources, self._place)
        is_pure = not any(operator.has_attr("seed") for operator in operators)
        reads, descs = [*map(self._value, sources)], [*map(carrier, outputs.values())]
        made = self.graph.foreign("in Paddle", "; ".join(self._why(order)), function, reads, descs, is_pure=is_pure)
        self._values |= zip(outputs, made, strict=True)


def _literal(value: Any) -> Any:
    require(_name(source := value.get_defining_op()) in ("full", "full_int_array"), "an option is computed")
    return source.attrs()["value"]


def _run(function: Any, sources: Sequence[Any], place: Any, tensors: list[Tensor]) -> list[Any]:
    results = function(*(from_carrier(tensor, value, place) for tensor, value in zip(tensors, sources, strict=True)))
    return [*map(to_carrier, results)]
