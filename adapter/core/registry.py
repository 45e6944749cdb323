"""Finds the plugins on first use, and keeps what they provide in order."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any, TypeVar

import pluggy

from adapter.core.problem import Direction, Problem, check
from adapter.core.protocols import Engine, Framework, Hooks, Implementation, Operator
from adapter.errors import EngineUnavailable, InvalidArgument

# Later plugins are asked first, so the two protocols, which take almost anything, lead.
_BUILT_IN = (
    *(f"adapter.plugins.{name}" for name in ("cuda_array", "dlpack", "numpy", "caffe2", "cupy", "paddle", "torch")),
    *(f"adapter.engines.{name}" for name in ("reference", "cpu", "cuda")),
)
_PROVIDES = {"adapter_frameworks": Framework, "adapter_engines": Engine, "adapter_implementations": Implementation}
_lock = threading.RLock()
_caches: list[Any] = []
_Function = TypeVar("_Function", bound=Callable[..., Any])
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass
class Registry:
    manager: pluggy.PluginManager = field(default_factory=lambda: pluggy.PluginManager("adapter"))
    frameworks: list[Framework] = field(default_factory=list)
    engines: dict[str, Engine] = field(default_factory=dict)
    implementations: list[Implementation] = field(default_factory=list)
    operators: dict[str, Operator] = field(default_factory=dict)
    status: dict[str, str] = field(default_factory=dict)  # by plugin name

    def add(self, plugin: object, name: str | None) -> None:
        """Take all that a plugin provides, or nothing."""
        name = self.manager.register(plugin, name)
        try:
            self.manager.check_pending()
            frameworks, engines, implementations = (self._ask(plugin, *hook) for hook in _PROVIDES.items())
            operators = self._ask(plugin, "adapter_caffe2_operators", Operator)
            ordered = sorted(implementations + self.implementations, key=lambda each: -each.priority)
        except BaseException:
            self.manager.unregister(plugin)
            raise
        self.frameworks, self.implementations = frameworks + self.frameworks, ordered
        self.engines |= {engine.kind: engine for engine in engines}
        self.operators |= {operator.type: operator for operator in operators}
        self.status[str(name)] = "loaded"

    def _ask(self, plugin: object, hook: str, expected: type) -> list[Any]:
        others = [other for other in self.manager.get_plugins() if other is not plugin]
        items = [item for answer in self.manager.subset_hook_caller(hook, others)() for item in answer]
        for item in items:
            check(isinstance(item, expected), f"{hook} returned {item!r}, which is not an adapter.{expected.__name__}")
            check(_is_complete(item), f"{hook} returned {item!r}, which lacks a required part")
        return items


def _is_complete(item: Any) -> bool:
    """Every call consults these parts, so one plugin that lacked them would break all the others."""
    if isinstance(item, Framework):
        return isinstance(getattr(item, "name", None), str) and type(item).takes is not Framework.takes
    if isinstance(item, Engine):
        return isinstance(getattr(item, "kind", None), str)
    if isinstance(item, Operator):
        return isinstance(item.type, str) and callable(item.build)
    return isinstance(item.problem, type) and isinstance(item.name, str)


_registry: Registry | None = None


def registry() -> Registry:
    global _registry
    with _lock:
        if _registry is None:
            built_in = Registry()
            built_in.manager.add_hookspecs(Hooks)
            for module in _BUILT_IN:
                built_in.add(import_module(module), module)
            _registry = built_in  # an outside plugin may use the library as it loads
            _load_entry_points(built_in)
        return _registry


def _load_entry_points(into: Registry) -> None:
    from importlib.metadata import entry_points  # slow to import

    for entry in entry_points(group="adapter"):
        try:
            into.add(entry.load(), entry.name)
        except (Exception, SystemExit) as error:
            into.status[entry.name] = f"failed to load: {type(error).__name__}: {error}"
            warnings.warn(f"adapter plugin {entry.name!r} {into.status[entry.name]}", RuntimeWarning, stacklevel=2)
    _forget()


def register(plugin: object, name: str | None = None) -> None:
    """Add a module or object whose hooks are marked with `adapter.hookimpl`."""
    with _lock:
        try:
            registry().add(plugin, name)
        except (ValueError, pluggy.PluginValidationError) as error:
            raise InvalidArgument(f"cannot register {plugin!r}: {error}") from error
        _forget()


def cached(function: _Function) -> _Function:
    """A bounded cache of answers that depend on the plugins, emptied when one is added."""
    wrapper: Any = lru_cache(maxsize=1024, typed=True)(function)
    _caches.append(wrapper)
    return wrapper  # type: ignore[no-any-return]


def _forget() -> None:
    for answers in _caches:
        answers.cache_clear()


@cached
def framework_for(cls: type) -> Framework:
    for framework in registry().frameworks:
        if framework.takes(cls):
            return framework
    raise InvalidArgument(f"{cls.__name__} is not a tensor of any known framework ({_framework_names()})")


@cached
def framework_named(name: str) -> Framework:
    for framework in registry().frameworks:
        if framework.name == name:
            return framework
    raise InvalidArgument(f"unknown framework {name!r}: choose from {_framework_names()}")


def _framework_names() -> str:
    return ", ".join(sorted(framework.name for framework in registry().frameworks))


def engine_of(device: str) -> Engine:
    """The engine of a kind or device, whether or not it can run here."""
    engines = registry().engines
    kind, colon, index = str(device).partition(":")
    if kind not in engines or (colon and not index.isdecimal()):
        raise InvalidArgument(f"unknown engine {device!r}: choose from any, {', '.join(engines)}")
    return engines[kind]


@cached
def available_engine(device: str) -> Engine:
    engine = engine_of(device)
    if reason := engine.unavailable(device):
        raise EngineUnavailable(f"engine {device} is unavailable: {reason}")
    return engine


@cached
def implements(problem_type: type[Problem], device: str) -> bool:
    """Whether the device's engine has any implementation of this type of problem."""
    kind = engine_of(device).kind
    return any(issubclass(problem_type, each.problem) and each.engine == kind for each in registry().implementations)


@cached
def implementations(problem_type: type[Problem], direction: Direction, kind: str) -> tuple[Implementation, ...]:
    return tuple(
        each
        for each in registry().implementations
        if issubclass(problem_type, each.problem) and direction in each.directions and each.engine == kind
    )
