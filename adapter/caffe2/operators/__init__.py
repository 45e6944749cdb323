"""Caffe2's operators in terms of primitives. Importing a module here enters its operators in the table."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches

from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators import fill, int8, normalization, pointwise, pooling, shapes, weighted  # noqa: F401
from adapter.caffe2.operators.table import MANY, TABLE, Eager, Lowering
from adapter.core.problem import check
from adapter.core.protocols import Operator
from adapter.core.registry import registry
from adapter.errors import AdapterError, InvalidArgument, Unimplemented


def build(arguments: Arguments) -> Lowering | Eager:
    plugged = registry().operators
    if arguments.type in plugged:
        return _from_plugin(plugged[arguments.type], arguments)
    if arguments.type not in TABLE:
        close = get_close_matches(str(arguments.type)[:100], [*TABLE, *plugged], 1, 0.75)
        raise Unimplemented(
            f"unknown operator; {f'{close[0]} is the nearest, and ' if close else ''}a plugin can add it"
        )
    entry = TABLE[arguments.type]
    _check_count("inputs", arguments.inputs, entry.inputs)
    _check_count("outputs", arguments.outputs, entry.outputs)
    arguments.channels_last()  # any operator may carry an order, and none may misspell it
    return entry.build(arguments)


def _check_count(side: str, count: int, allowed: Collection[int]) -> None:
    if count not in allowed:
        wanted = "at least 1" if allowed is MANY else " or ".join(map(str, allowed))
        raise InvalidArgument(f"it has {count} {side}, but needs {wanted}")


def _from_plugin(operator: Operator, arguments: Arguments) -> Eager:
    try:
        function = operator.build(**arguments.as_keywords())
    except AdapterError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgument(str(error)) from error
    check(callable(function), f"the plugin's build returned {type(function).__name__}, not a function")
    return Eager(function)
