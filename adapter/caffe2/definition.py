"""Makes OperatorDefs, and reads their arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from adapter.caffe2.schema import is_message, message
from adapter.core.problem import MAX_OPTION, check, one_of, whole
from adapter.errors import InvalidArgument

# They tune one of Caffe2's engines or label the operator, and leave its result alone.
_HINTS = {
    *("algo", "convolution_transform_strategy", "cudnn_exhaustive_search", "cudnn_state", "deterministic", "engine"),
    *("enable_tensor_core", "exhaustive_search", "float16_compute", "followed_by", "force_algo", "force_algo_dgrad"),
    *("force_algo_fwd", "force_algo_wgrad", "is_test", "net_pos", "no_bias", "order", "shared_buffer"),
    *("training_mode", "use_cudnn", "use_gpu_engine", "ws_nbytes_limit"),
}


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: Any = None,
    arg: Iterable[Any] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **arguments: Any,
) -> Any:
    """An OperatorDef. `inputs` and `outputs` are a name or a list of names, and an argument of None is left out."""
    blobs = {"input": inputs, "output": outputs, "control_input": control_input}
    try:
        names = {key: [value] if isinstance(value, str) else value for key, value in blobs.items()}
        operator = message("OperatorDef")(type=operator_type, name=name, engine=engine, debug_info=debug_info, **names)
        if device_option is not None:
            check(is_message(device_option, "DeviceOption"), "device_option must be a DeviceOption")
            operator.device_option.ParseFromString(device_option.SerializeToString())
            operator.device_option.SetInParent()
        if (seed := arguments.pop("random_seed", None)) is not None:
            operator.device_option.random_seed = seed
        for each in arg or ():
            check(is_message(each, "Argument"), "arg must be a list of Arguments")
            operator.arg.add().ParseFromString(each.SerializeToString())
        for key, value in arguments.items():
            if value is not None:
                operator.arg.add(name=key, **_field(key, value))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot create operator {operator_type!r}: {error}") from None
    return operator


def _field(key: str, value: Any) -> dict[str, Any]:
    """The field of an Argument that holds such a value."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return {"floats": value.reshape(-1).tolist()}
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    values = list(value.flat if isinstance(value, np.ndarray) else value) if is_list else [value]
    for one, many, kind, convert in (("i", "ints", Integral | np.bool_, int), ("f", "floats", Real, float)):
        if all(isinstance(each, kind) for each in values):
            return {many: list(map(convert, values))} if is_list else {one: convert(value)}
    check(all(isinstance(each, str | bytes) for each in values), f"{key} must be numbers or strings, not {value!r:.80}")
    strings = [each.encode() if isinstance(each, str) else each for each in values]
    return {"strings": strings} if is_list else {"s": strings[0]}


class Arguments:
    """One operator's arguments, checked as they are read. A default of None makes one required."""

    def __init__(self, operator: Any) -> None:
        self.type, self.inputs, self.outputs = operator.type, len(operator.input), len(operator.output)
        device = operator.device_option
        self.seed: int | None = device.random_seed if device.HasField("random_seed") else None
        self.engine: str = str(operator.engine)
        self.declared_bytes = 0  # that a fill will write
        self._given: dict[str, Any] = {}
        for argument in operator.arg:
            first = self._given.setdefault(argument.name, argument)
            check(first is argument or first == argument, f"{argument.name} is given twice, with different values")
        self.unread = self._given.keys() - _HINTS

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def _take(self, name: str) -> tuple[str, Any]:
        """The field that is set, and its value. An empty list sets none."""
        self.unread.discard(name)
        fields = [(field.name, value) for field, value in self._given[name].ListFields() if field.name != "name"]
        check(len(fields) < 2, f"{name} has more than one value: {', '.join(key for key, _ in fields)}")
        return fields[0] if fields else ("", [])

    def get(self, name: str, default: Any, wanted: str, *fields: str) -> Any:
        if name not in self:
            check(default is not None, f"it needs the argument {name}")
            return default
        field, value = self._take(name)
        shown = repr(value) if field in ("i", "f", "s") else f"a list of {field}" if field else "empty"
        check(field in fields, f"{name} must be {wanted}, but is {shown:.80}")
        return value

    def integer(self, name: str, default: int | None = None, minimum: int = -MAX_OPTION) -> int:
        return whole(name, self.get(name, default, "an integer", "i"), minimum)

    def integers(self, name: str, default: Collection[int] | None = None, minimum: int = -(2**63)) -> list[int]:
        values = list(self.get(name, default, "a list of integers", "ints", ""))
        check(min(values, default=minimum) >= minimum, f"{name} must not be below {minimum}, but is {values}")
        return values

    def choice(self, name: str, default: int | None, choices: Collection[int]) -> int:
        value = self.integer(name, default)
        check(value in choices, f"unknown {name} {value}: choose from {', '.join(str(int(each)) for each in choices)}")
        return value

    def flag(self, name: str, default: bool | None = False) -> bool:
        return bool(self.choice(name, default, (0, 1)))

    def number(self, name: str, default: float | None = None, finite: bool = True) -> float:
        value = float(self.get(name, default, "a number", "f", "i"))
        check(np.isfinite(value) or not (finite or np.isnan(value)), f"{name} must be a finite number, not {value}")
        return value

    def word(self, name: str, default: str, choices: Collection[str]) -> str:
        return one_of(name, self.get(name, default.encode(), "a string", "s").decode(errors="replace"), choices)

    def channels_last(self) -> bool:
        return self.word("order", "NCHW", ("NCHW", "NHWC", "nchw", "nhwc")).upper() == "NHWC"

    def as_keywords(self) -> dict[str, Any]:
        """For a plugin: numbers, lists and strings, which stay bytes unless they are UTF-8."""
        taken = {name: self._take(name) for name in self._given}
        lists = ("ints", "floats", "strings", "nets", "tensors", "qtensors")
        return {name: [*map(_text, value)] if key in lists else _text(value) for name, (key, value) in taken.items()}


def _text(value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value
