"""Primitive: a planned problem. It checks its arguments, and bridges those that its kernel cannot take."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from adapter.core import registry
from adapter.core.arrays import Constant, spanned_bytes
from adapter.core.config import choose_device, current, implementation_name
from adapter.core.memory import allocate, allocate_beside, check_output, overlap, view
from adapter.core.problem import Direction, Problem, check, is_activation, one_of
from adapter.core.protocols import Implementation, Outranked, Plan
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument, Unimplemented
from adapter.layout import MemoryDesc
from adapter.layout.desc import split_axis
from adapter.layout.tag import OPAQUE

_token_of = attrgetter("_token")


class Primitive:
    """Made by `adapter.primitive`. It holds no data, so any number of threads may call it at once."""

    def __init__(self, problem: Problem, direction: Direction, engine: str, impl: str, plan: Plan) -> None:
        self.problem, self.direction, self.engine, self.impl = problem, direction, engine, impl
        inputs, outputs = problem.arguments(direction)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._declared = inputs | outputs
        self._wanted = {name: plan.descs.get(name, desc) for name, desc in self._declared.items()}
        self._descs = {
            name: _resolve(desc, self._wanted[name], name in inputs and not is_activation(name))
            for name, desc in self._declared.items()
        }
        self._run = plan.run if any(desc.size for desc in outputs.values()) else _do_nothing
        self._follows_data = False  # no engine was named, so a call with tensors on another one is planned for that
        # Tensors never change, so those that needed no bridge need no second check.
        self._last: tuple[object, Callable[[], None] | None] = (None, None)

    @property
    def descs(self) -> dict[str, MemoryDesc]:
        """All that it reads and writes, by name, with `any` resolved."""
        return dict(self._descs)

    def __repr__(self) -> str:
        return f"<Primitive {type(self.problem).__name__} {self.direction} {self.impl}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return primitive, (self.problem, self.direction, None if self._follows_data else self.engine)

    def __call__(self, /, **arguments: Any) -> dict[str, Tensor]:
        """Run it. Outputs that are passed are written in place; all outputs are returned."""
        try:
            identity = [*arguments, *map(_token_of, arguments.values())]
        except AttributeError:  # a framework's tensor
            identity = []
        last, again = self._last
        if identity == last and not current().verbose:
            again() if again else self._run(arguments)
            return {name: arguments[name] for name in self.outputs}
        tensors, descs = {}, self._descs
        for name, value in arguments.items():
            if value is not None:
                tensors[name] = value if type(value) is Tensor else view(value)
        home = device_of(tensors, self.engine)
        if home != self.engine and self._follows_data and registry.implements(type(self.problem), home):
            return primitive(self.problem, self.direction, home)(**tensors)
        self._check(tensors)
        ready = self._separate(tensors, self.outputs)
        if len(tensors) < len(descs):
            for name in descs.keys() - tensors.keys():
                if name in self.inputs and descs[name].size:
                    raise InvalidArgument(f"{name} is missing: this primitive reads {', '.join(self.inputs)}")
                ready[name] = _allocate_for(tensors, descs[name], home)
        self._execute(ready)
        is_ready = identity and ready is tensors and len(arguments) == len(descs) and home == self.engine
        if is_ready and all(arguments[name] is tensors.get(name) for name in descs):
            self._remember(identity, tensors)
        return {name: ready[name] for name in self.outputs}

    def _remember(self, identity: object, tensors: Mapping[str, Tensor]) -> None:
        """A bound call reads only addresses, so to it another spelling of the same memory is as good."""
        others = [(tensors[name]._desc, desc) for name, desc in self._wanted.items() if tensors[name]._desc != desc]
        if all(given._memory == wanted._memory for given, wanted in others):
            again = self._bind(tensors)
            if again or not others:
                self._last = identity, again

    def _bind(self, tensors: Mapping[str, Tensor]) -> Callable[[], None] | None:
        """The kernel's call on these very addresses, if its engine offers one. It keeps no tensor alive."""
        bind = getattr(self._run, "bind", None)
        return bind(tensors) if bind else None

    def _repeater(self, tensors: dict[str, Tensor]) -> Callable[[], None]:
        """For checked tensors on its engine, which the caller keeps alive. It may skip the verbose log."""
        is_ready = all(tensors[name]._desc._memory == desc._memory for name, desc in self._wanted.items())
        return (self._bind(tensors) if is_ready else None) or partial(self._execute, tensors)

    def _check(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            desc, expected = tensor._desc, self._descs.get(name)
            if desc is expected:
                continue
            if expected is None:
                raise InvalidArgument(f"unknown argument {name!r}: this primitive takes {', '.join(self._descs)}")
            is_known = desc.shape in (expected.shape, self._declared[name].shape)
            if not is_known and desc.shape != self.problem._split_shape(name):
                raise InvalidArgument(f"{name} has shape {desc.shape}, but must have shape {expected.shape}")
            if desc.dtype != expected.dtype and desc.dtype != self._declared[name].dtype:
                raise InvalidArgument(f"{name} is {desc.dtype}, but must be {expected.dtype}")

    def _separate(self, tensors: dict[str, Tensor], outputs: Iterable[str], label: str = "") -> dict[str, Tensor]:
        """Check the outputs that the caller gave. An input that one of them would spoil too early is copied."""
        for name in outputs:
            if (output := tensors.get(name)) is None:
                continue
            check_output(label or name, output)
            shared = []
            for other, tensor in tensors.items():
                if other != name and overlap(output, tensor):
                    shared.append(other)
            if not shared:
                continue
            allowed = self.problem.in_place(name)
            in_place = [other for other in shared if other in allowed and _same_place(output, tensors[other])]
            if not in_place or any(other in self.outputs for other in shared):
                raise InvalidArgument(f"{label or name} overlaps {shared[0]}: give it memory of its own")
            spoilt = {other: tensors[other] for other in shared if other not in in_place}
            tensors = tensors | {other: _bridge(old, old._desc.replace(), old._engine) for other, old in spoilt.items()}
        return tensors

    def _execute(self, tensors: dict[str, Tensor], note: str = "") -> None:
        """Run on checked tensors."""
        engine = self.engine
        for name, wanted in self._wanted.items():
            tensor = tensors[name]
            if (tensor._desc is not wanted and tensor._desc._key != wanted._key) or tensor._engine != engine:
                return self._execute_bridged(tensors, note)
        if not current().verbose:
            return self._run(tensors)
        start = time.perf_counter()
        self._run(tensors)
        registry.engine_of(engine).synchronize(engine)
        layouts = ", ".join(f"{name} {desc}" for name, desc in self._wanted.items() if desc.size)
        _log(f"{note}{type(self.problem).__name__.lower()} {self.direction} {self.impl}; {layouts}", start)

    def _execute_bridged(self, tensors: dict[str, Tensor], note: str) -> None:
        given = tensors["weights"]._desc if "weights" in self.inputs else None
        if given and given._packing and given != self._wanted["weights"] and not self._declared["weights"]._packing:
            # Nothing unpacks them, and saved ones may come from a release that chose another packing.
            problem: Any = self.problem
            return primitive(replace(problem, weights=given), self.direction, self.engine)._execute(tensors, note)
        stand_ins, to_copy_back = {}, []
        for name, wanted in self._wanted.items():
            tensor = tensors[name]
            if tensor._desc._memory == wanted._memory and tensor._engine == self.engine:
                stand_ins[name] = tensor._as(wanted)
            elif name in self.inputs:
                stand_ins[name] = _allocate_for(tensors, wanted, self.engine)
                copy_into(stand_ins[name], tensor)
            else:
                stand_ins[name] = _allocate_for(tensors, wanted, self.engine)
                to_copy_back.append(name)
        self._execute(stand_ins, note)
        for name in to_copy_back:
            copy_into(tensors[name], stand_ins[name])


def _allocate_for(tensors: Mapping[str, Tensor], desc: MemoryDesc, device: str) -> Tensor:
    like = next((each for each in tensors.values() if each._stream), None) if device != "cpu" else None
    return allocate(desc, device) if like is None else allocate_beside(like, desc, device)


def _do_nothing(tensors: Mapping[str, Tensor]) -> None:
    pass


def _resolve(declared: MemoryDesc, wanted: MemoryDesc, is_parameter: bool) -> MemoryDesc:
    """Weights are packed once, so theirs is the kernel's type too. Other tensors keep the type that was declared."""
    if declared.format not in ("any", *OPAQUE) or declared._packing:
        return declared
    keeps_type = wanted.dtype == declared.dtype or (is_parameter and declared.dtype != "bin")
    return wanted if keeps_type else wanted.replace(dtype=declared.dtype)


def _same_place(a: Tensor, b: Tensor) -> bool:
    return a._pointer == b._pointer and a._desc._memory == b._desc._memory


def _log(what: str, start: float) -> None:
    print(f"adapter: {what}; {(time.perf_counter() - start) * 1e3:.3f} ms", file=sys.stderr)


def device_of(tensors: Mapping[str, Tensor], default: str = "cpu") -> str:
    """The one device that the tensors of a call are on."""
    device = None
    for tensor in tensors.values():
        if type(tensor._owner) is Constant:
            continue
        if device is not None and tensor._engine != device:
            places = ", ".join(f"{name} is on {each._engine}" for name, each in tensors.items())
            raise InvalidArgument(f"the tensors are on different devices: {places}")
        device = tensor._engine
    return device or default


def _bridge(tensor: Tensor, desc: MemoryDesc, device: str) -> Tensor:
    result = allocate_beside(tensor, desc, device)
    copy_into(result, tensor)
    return result


def copy_into(dst: Tensor, src: Tensor) -> None:
    """Copy between separate tensors of any layouts, types and devices. One may have its first axis split in groups."""
    if src._engine != dst._engine:
        return _transfer(dst, src)
    if src._engine != "cpu" and not registry.implements(Reorder, src._engine):
        return _reorder_on_host(dst, src)
    if src.ndim > dst.ndim:
        plain = src if src._desc.strides else _bridge(src, MemoryDesc(src.shape, src.dtype), src._engine)
        if dst._desc.strides is None:
            plain = _bridge(plain, MemoryDesc(src.shape, src.dtype), src._engine)
            return copy_into(dst, plain._as(MemoryDesc(dst.shape, src.dtype)))
        src, dst = plain, dst._as(split_axis(dst._desc, 0, src.shape[0]))
    elif src.ndim < dst.ndim:
        plain = src if src._desc.strides else _bridge(src, MemoryDesc(src.shape, src.dtype), src._engine)
        src = plain._as(split_axis(plain._desc, 0, dst.shape[0]))
    reorder_between(src._desc, dst._desc, src._engine)._execute({"src": src, "dst": dst}, "inserted ")


def reorder_between(src: MemoryDesc, dst: MemoryDesc, device: str) -> Primitive:
    return _reorder_between(src, dst, device, current().for_plans)


@registry.cached
def _reorder_between(src: MemoryDesc, dst: MemoryDesc, device: str, settings: object) -> Primitive:
    return primitive(Reorder(src, dst), engine=device)


def _reorder_on_host(dst: Tensor, src: Tensor) -> None:
    """For an engine that only copies bytes. A strided `dst` makes the trip too, so that its gaps are kept."""
    source, target = allocate(src._desc, "cpu"), allocate(dst._desc, "cpu")
    _transfer(spanned_bytes(source), spanned_bytes(src))
    if dst.format == "strided":
        _transfer(spanned_bytes(target), spanned_bytes(dst))
    copy_into(target, source)
    _transfer(spanned_bytes(dst), spanned_bytes(target))


def _transfer(dst: Tensor, src: Tensor) -> None:
    """Bytes cross between devices as they are; any reorder runs on a side that needs it."""
    kinds = {registry.engine_of(each._engine).kind for each in (src, dst)} - {"cpu"}
    if src.format == "strided" or len(kinds) > 1:
        return copy_into(dst, _bridge(src, src._desc.replace(), src._engine if src.format == "strided" else "cpu"))
    if dst._desc._memory != src._desc._memory or dst.format == "strided":
        if src._engine == "cpu" and dst.format != "strided":
            return copy_into(dst, _bridge(src, dst._desc, "cpu"))
        return copy_into(dst, _bridge(src, src._desc, dst._engine))
    start = time.perf_counter()
    registry.available_engine(dst._engine if src._engine == "cpu" else src._engine).copy(dst, src)
    if current().verbose:
        _log(f"transfer from {src._engine} to {dst._engine}; {src._desc}", start)


def _direction_of(problem: Problem, direction: str) -> Direction:
    check(isinstance(problem, Problem), f"expected a problem such as adapter.Pooling, not {type(problem).__name__}")
    if one_of("direction", direction, Direction.__members__) not in problem.directions:
        raise InvalidArgument(f"{problem} has no direction {direction}: choose from {', '.join(problem.directions)}")
    return Direction(direction)


def _is_called(implementation: Implementation, name: str) -> bool:
    return name in (implementation.name, implementation.name.partition(":")[0])


@registry.cached
def _plan(problem: Problem, direction: Direction, device: str, settings: object, impl: str, strict: bool) -> Primitive:
    candidates = registry.implementations(type(problem), direction, registry.available_engine(device).kind)
    named = [each for each in candidates if _is_called(each, impl)]
    reasons = []
    # A setting covers many primitives, so it binds only those that have an implementation of that name.
    for implementation in named if named or strict else candidates:
        try:
            return Primitive(problem, direction, device, implementation.name, implementation.plan(problem, direction))
        except Unimplemented as refusal:
            if named and isinstance(refusal, Outranked):
                return Primitive(problem, direction, device, implementation.name, refusal.make_plan())
            reasons.append(f"\n  {implementation.name}: {refusal}")
    which = f"no implementation called {impl!r}" if named or strict else "no implementation"
    raise Unimplemented(f"{which} on {device} takes {direction} of {problem}{''.join(reasons)}")


@registry.cached
def _plan_anywhere(*key: Any) -> Primitive:
    planned = object.__new__(Primitive)
    vars(planned).update(vars(_plan(*key)), _follows_data=True)
    return planned


def primitive(
    problem: Problem, direction: str = "forward_inference", engine: str | None = None, impl: str | None = None
) -> Primitive:
    """Plan a problem with the first implementation that takes it, or with the one called `impl`."""
    settings = current()
    name = settings.impl if impl is None else implementation_name(impl)
    device, strict = choose_device(engine, settings), impl is not None and name != "any"
    planner = _plan_anywhere if (engine or settings.engine) == "any" and not strict else _plan
    return planner(problem, _direction_of(problem, direction), device, settings.for_plans, name, strict)


def explain(
    problem: Problem, direction: str = "forward_inference", engine: str | None = None
) -> list[tuple[str, str | None]]:
    """Each implementation in the order tried, with its reason for refusing the problem, or None if it takes it."""
    way, device = _direction_of(problem, direction), engine or current().engine
    device = "cpu" if device == "any" else device
    owner = registry.engine_of(device)
    answers = []
    for implementation in registry.implementations(type(problem), way, owner.kind):
        reason = owner.unavailable(device)
        try:
            if reason is None:
                implementation.plan(problem, way)
        except Unimplemented as refusal:
            reason = str(refusal)
        answers.append((implementation.name, reason))
    return answers
