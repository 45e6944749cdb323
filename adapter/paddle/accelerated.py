"""`accelerate`: a copy of a model whose layers run as graphs where they can, and in Paddle where they cannot."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddle.utils import flatten, map_structure

from adapter.core import registry
from adapter.core.config import choose_device, current
from adapter.core.exchange import allocate_in
from adapter.core.memory import allocate, view
from adapter.core.problem import check
from adapter.core.protocols import require
from adapter.errors import EngineUnavailable, Unimplemented
from adapter.graph.quantise import Ranges
from adapter.paddle.tracing import PLAIN, replica, trace, untraceable
from adapter.paddle.translation import Translation, carrier, from_carrier, is_native, to_carrier
from adapter.paddle.weights import Watch

MAX_CALIBRATION_BATCHES = 256
_MOST_SHAPES = 8  # that each layer keeps a program for
_TOLERANCE = {"float32": 1e-3, "float64": 1e-3, "float16": 3e-2, "bfloat16": 1e-1}  # of the largest result
_lock = threading.RLock()  # tracing puts every thread in Paddle's static mode, so calls take turns
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _are_tensors(args: Any, kwargs: Any) -> bool:
    """The usual arguments. Paddle's walks over nested ones take as long as a small layer."""
    return not kwargs and all(isinstance(each, paddle.Tensor) for each in args)


def _tensors(structure: Any) -> list[Any]:
    return [each for each in flatten(structure) if isinstance(each, paddle.Tensor)]


class _Compiled:
    """One layer, for one signature of its arguments."""

    def __init__(self, layer: Any, arguments: tuple[Any, Any], engine: str | None, ranges: Ranges | None) -> None:
        first = _tensors(arguments)[0]
        self.trace, self._place, self._home = trace(layer, arguments), first.place, view(to_carrier(first)).engine
        translation, device = Translation(self.trace, first.place), choose_device(engine, current(), self._home)
        self.program = translation.graph.compile(translation.outputs, device, ranges)
        self.watch = Watch(tensor for _, tensor, _ in self.trace.parameters)
        self.operators = tuple(operator.name() for operator in self.trace.program.global_block().ops)
        self._outputs = [(value, carrier(value), is_native(value)) for value in self.trace.outputs]

    def __call__(self, arguments: tuple[Any, Any], ranges: Ranges | None = None) -> Any:
        framework = registry.framework_named("paddle")
        made = [
            allocate_in(framework, desc, self._home) if native else (None, allocate(desc, "cpu"))
            for _, desc, native in self._outputs
        ]
        inputs = arguments[0] if _are_tensors(*arguments) else _tensors(arguments)
        self.program.run([*map(to_carrier, inputs)], [tensor for _, tensor in made], ranges)
        results = (
            result if native else from_carrier(tensor, value, self._place)
            for (result, tensor), (value, _, native) in zip(made, self._outputs, strict=True)
        )
        if isinstance(self.trace.result, paddle.pir.Value):
            return next(results)
        return map_structure(lambda each: each if isinstance(each, PLAIN) else next(results), self.trace.result)


def _agree(actual: Any, expected: Any) -> bool:
    """Paddle's ReLU and max pooling drop NaN and ours keep it, so only finite values are compared."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    a, b = (each.astype("float64").numpy() for each in (actual, expected))
    finite, tolerance = np.isfinite(a) & np.isfinite(b), _TOLERANCE.get(str(actual.dtype).rpartition(".")[2], 0)
    return bool(np.abs(a[finite] - b[finite]).max(initial=0) <= tolerance * np.abs(b[finite]).max(initial=0))


class _Forward:
    """Stands in for a layer's forward. If the layer cannot be one graph, it runs, and each sublayer tries in turn."""

    def __init__(self, owner: Accelerated, name: str, layer: Any, untouched: Any) -> None:
        self._owner, self._name, self._in_paddle, self._untouched = owner, name, layer.forward, untouched
        self.ranges: Ranges = {}
        self.known: dict[Any, _Compiled | str] = {}  # a string says why there is no graph
        self._checked: set[tuple[str, ...]] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments, owner, settings = (args, kwargs), self._owner, current()
        given = tuple(map(_signature, args)) if _are_tensors(*arguments) else repr(map_structure(_signature, arguments))
        key = (given, settings.engine, settings.isa, settings.impl)
        if any(isinstance(each, _Compiled) and each.watch.is_stale for each in self._likely(key)):
            owner.refresh()
        found = self.known.pop(key, None) or self._compile(arguments)
        self.known[key] = owner._ran[self._name] = found
        if len(self.known) > _MOST_SHAPES:
            del self.known[next(iter(self.known))]
        if isinstance(found, str):
            return self._in_paddle(*args, **kwargs)
        return found(arguments, self.ranges if owner._is_calibrating else None)

    def _likely(self, key: Any) -> Iterable[_Compiled | str]:
        """The program that will run; or if there is none, those that must not disagree with the new one."""
        return [self.known[key]] if key in self.known else self.known.values()

    def _compile(self, arguments: tuple[Any, Any]) -> _Compiled | str:
        build = partial(_Compiled, self._untouched, arguments, self._owner._engine)
        try:
            is_plain = all(isinstance(each, (*PLAIN, paddle.Tensor)) for each in flatten(arguments))
            require(is_plain and _tensors(arguments), "its arguments are not just tensors and plain values")
            ranges = None if self._owner._is_calibrating else self.ranges
            compiled = build(ranges)
            if compiled.operators not in self._checked:
                self._check(build(None) if ranges else compiled, arguments)
            return compiled
        except Unimplemented as refusal:
            return str(refusal)
        except (EngineUnavailable, MemoryError):
            raise
        except Exception as error:  # if the fault is the caller's, running the layer in Paddle raises it
            return untraceable(error)

    def _check(self, compiled: _Compiled, arguments: tuple[Any, Any]) -> None:
        """A trace cannot see randomness, or a tensor changed through a view of it."""
        args, kwargs = map_structure(lambda each: each.clone() if isinstance(each, paddle.Tensor) else each, arguments)
        expected = _tensors((replica(self._untouched, {}).forward(*args, **kwargs), args, kwargs))
        actual = _tensors((compiled(arguments), *arguments))
        agrees = len(actual) == len(expected) and all(map(_agree, actual, expected))
        require(agrees, "its trace does not give what it gives")
        self._checked.add(compiled.operators)


def _signature(each: Any) -> Any:
    if isinstance(each, paddle.Tensor):
        return f"{each.shape} {each.dtype} {each.place}"
    return repr(each) if isinstance(each, PLAIN) else "other"


class Accelerated(paddle.nn.Layer):  # type: ignore[misc]
    """Made by `accelerate`. It shares the model's parameters, under the same names."""

    def __init__(self, model: Any, calibration: list[Any], engine: str | None) -> None:
        super().__init__()
        untouched, running = replica(model, {}), replica(model, {})
        forwards = []
        for (name, layer), twin in zip(
            running.named_sublayers(include_self=True), untouched.sublayers(include_self=True), strict=True
        ):
            vars(layer)["forward"] = _Forward(self, name or type(model).__name__, layer, twin)
            forwards.append(layer.forward)
        shared = ("_parameters", "_buffers", "_sub_layers", "_non_persistable_buffer_names_set")
        self.__dict__.update({name: getattr(running, name) for name in shared}, training=False)
        self.__dict__.update(_model=running, _untouched=untouched, _forwards=forwards, _calibration=calibration)
        self._engine, self._is_calibrating, self._ran = engine, False, dict[str, _Compiled | str]()
        self.refresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerated, (self._untouched, self._calibration, self._engine)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            return super().__call__(*args, **kwargs)

    def refresh(self) -> None:
        """Read the weights again, and repeat any calibration."""
        with _lock, paddle.no_grad():
            for each in self._forwards:
                each.ranges, each.known = {}, {}
            try:
                self._is_calibrating = True
                for batch in self._calibration:
                    self._model(*batch)
            finally:
                self._is_calibrating = False
            for each in self._forwards:  # the float programs go, and one stays to watch the weights
                programs = [found for found in each.known.values() if isinstance(found, _Compiled)]
                each.known = {None: programs[0]} if programs else {}

    def set_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().set_state_dict(*args, **kwargs)
        finally:
            self.refresh()

    set_dict = load_dict = set_state_dict

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        check(paddle.in_dynamic_mode(), "an accelerated model cannot be traced or exported: use the original")
        if self.training:  # as part of a larger model, it stays frozen
            for layer in self.sublayers(include_self=True):
                layer.training = False
        self._ran.clear()
        with paddle.no_grad():
            return self._model(*args, **kwargs)

    def report(self) -> str:
        """What ran where in the last call, and why anything stayed in Paddle."""
        parts = [
            f"{name} stays in Paddle: {found}" if isinstance(found, str) else f"{name}:\n{found.program.report()}"
            for name, found in list(self._ran.items())
        ]
        return "\n".join(parts) or "Nothing has run yet: the first call with each input shape builds its graph."


def _as_arguments(batch: Any) -> list[Any]:
    check(not isinstance(batch, Mapping), "a calibration batch is a tensor, or a tuple of the model's arguments")
    arguments = batch if isinstance(batch, list | tuple) else [batch]
    return [
        paddle.assign(each).detach() if isinstance(each, np.ndarray | paddle.Tensor) else each for each in arguments
    ]


def accelerate(model: Any, *, calibration: Iterable[Any] | None = None, engine: str | None = None) -> Accelerated:
    """A Layer that gives what `model` gives in evaluation mode, faster, and with no gradient.

    With `calibration`, a few typical input batches, its convolutions and linear layers run in int8.
    """
    check(isinstance(model, paddle.nn.Layer), f"accelerate takes a paddle.nn.Layer, not {type(model).__name__}")
    choose_device(engine, current())
    is_list = isinstance(calibration, Iterable) and not isinstance(calibration, np.ndarray | paddle.Tensor)
    check(calibration is None or is_list, "calibration must be a list of input batches")
    batches = [*map(_as_arguments, islice(calibration or (), MAX_CALIBRATION_BATCHES + 1))]
    check(
        calibration is None or 0 < len(batches) <= MAX_CALIBRATION_BATCHES,
        f"calibration needs 1 to {MAX_CALIBRATION_BATCHES} batches",
    )
    return Accelerated(model._untouched if isinstance(model, Accelerated) else model, batches, engine)
