"""Loads the C library, and binds its kernels to plans."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from sys import modules
from typing import Any, NamedTuple, TypeVar

import numpy as np

from adapter.core.arrays import address
from adapter.core.config import ISAS, current
from adapter.core.memory import allocate
from adapter.core.problem import Direction, Problem
from adapter.core.protocols import Implementation, Outranked, Plan, require
from adapter.core.tensor import Tensor
from adapter.engines.cpu.contest import Contest
from adapter.errors import EngineUnavailable
from adapter.layout import DataType, MemoryDesc

Run = Callable[[Mapping[str, Tensor]], None]
Argument = str | np.ndarray | None
IMPLEMENTATIONS: list[Implementation] = []
PART_EMPTY = "its vectors would be part empty, so narrower ones are faster"
_Planner = TypeVar("_Planner", bound=Callable[..., Plan])
_WORK_PER_THREAD = 16_000  # elements touched, below which waking another thread costs more than it saves


class Isa(NamedTuple):
    name: str
    lanes: int


_ISAS = dict(zip(ISAS, map(Isa, ISAS, (16, 8, 4)), strict=True))
AVX2 = _ISAS["avx2"]


@cache
def _load() -> tuple[Any, Any]:
    from cffi import FFI

    for folder in map(Path, modules["adapter.engines.cpu"].__path__):  # an editable install has two
        if (folder / "libkernels.so").exists():
            ffi, header = FFI(), (folder / "adapter.h").read_text()
            kernels = [f"adapter_{name}_{isa}" for name in re.findall(r"struct (\w+)_plan \{", header) for isa in ISAS]
            declarations = f"typedef int kernel(void *, uintptr_t *, int); kernel {', '.join(kernels)};"
            ffi.cdef(re.sub(r"(?m)^#.*", "", header) + declarations)
            return ffi, ffi.dlopen(str(folder / "libkernels.so"))
    raise EngineUnavailable(
        "the C library is not built: run `pip install .`, and import adapter from outside its sources"
    )


@cache
def constant(name: str) -> int:
    """The value of an enumerator in adapter.h."""
    return int(getattr(_load()[1], name.upper()))


def type_code(dtype: DataType | None) -> int:
    return constant(dtype or "none")


@cache
def has(feature: str) -> bool:
    return bool(_load()[1].adapter_cpu_features() & constant(f"has_{feature}"))


def largest_magnitude(s32: int, count: int) -> int:
    """NumPy would take as long as a small layer does."""
    return int(_load()[1].adapter_largest_magnitude(s32, count))


def supported_isas() -> list[str]:
    return [name for name in ISAS if name == "portable" or has(name)]


def chosen_isa() -> Isa:
    """The widest that the settings allow."""
    name, supported = current().isa, supported_isas()
    if name != "any" and name not in supported:
        raise EngineUnavailable(f"isa {name} is unavailable: this processor runs {', '.join(supported)}")
    return _ISAS[supported[0] if name == "any" else name]


def unless_narrower(is_faster: bool, plan: Plan) -> Plan:
    """Give way to the same kernel on narrower vectors, which comes next."""
    if is_faster:
        raise Outranked(PART_EMPTY, lambda: plan)
    return plan


def implements(
    problem_type: type[Problem], name: str, priority: int, directions: Sequence[Direction] = tuple(Direction)
) -> Callable[[_Planner], _Planner]:
    """Register `planner(problem, direction, isa)` once for each instruction set."""

    def register(planner: _Planner) -> _Planner:
        for isa in _ISAS.values():
            plan = partial(_plan_for, planner, isa)
            IMPLEMENTATIONS.append(
                Implementation(problem_type, tuple(directions), "cpu", f"{name}:{isa.name}", priority, plan)
            )
        return planner

    return register


def _plan_for(planner: Callable[..., Plan], isa: Isa, problem: Problem, direction: Direction) -> Plan:
    widest = chosen_isa()
    require(isa.name in supported_isas(), f"this processor lacks {isa.name}")
    require(isa.lanes <= widest.lanes, f"the isa setting is {widest.name}")
    return planner(problem, direction, isa)


class Kernel:
    """A C function with its plan filled in. `work` is roughly how many elements it touches."""

    def __init__(self, name: str, isa: Isa, work: float) -> None:
        self._ffi, library = _load()
        self._name, self._entry = name, getattr(library, f"adapter_{name}_{isa.name}")
        self._addresses = self._ffi.typeof("uintptr_t[]")
        self._most_threads = 1 + int(work // _WORK_PER_THREAD)
        self._tables: list[Any] = []  # the plan points into these

    def table(self, ctype: str, items: Sequence[Any]) -> Any:
        self._tables.append(self._ffi.new(f"{ctype}[]", list(items)))
        return self._tables[-1]

    def fill(self, choices: Sequence[dict[str, Any]] = ({},), /, **fields: Any) -> Kernel:
        """Each of `choices` completes the plan. They must give the same bits, since the fastest is found by trial."""
        distinct = [each for i, each in enumerate(choices) if each not in choices[:i]]
        plans = [self._ffi.new(f"struct {self._name}_plan *", fields | each) for each in distinct]
        self._plan: Any = plans if len(plans) > 1 else plans[0]
        self._function = Contest(self._entry, len(plans)) if len(plans) > 1 else self._entry
        return self

    def __call__(self, pointers: Any) -> None:
        threads = current().threads
        if self._function(self._plan, pointers, threads if threads < self._most_threads else self._most_threads):
            raise MemoryError(f"no memory for the scratch of the {self._name} kernel")

    def on(self, *arguments: Argument) -> Run:
        """The call that passes these: tensors by name, constant arrays, and for None a null pointer."""
        self._tables.append(arguments)
        passed = [each if isinstance(each, str) else 0 if each is None else address(each) for each in arguments]

        def run(tensors: Mapping[str, Tensor]) -> None:
            self([tensors[each]._pointer if type(each) is str else each for each in passed])

        def bind(tensors: Mapping[str, Tensor]) -> Callable[[], None]:
            pointers = [tensors[each]._pointer if type(each) is str else each for each in passed]
            return partial(self.__call__, self._ffi.new(self._addresses, pointers))

        def between(src: int, dst: int) -> None:
            pointers = passed.copy()
            pointers[0], pointers[last] = src, dst
            self(pointers)

        vars(run)["bind"] = bind
        if [each for each in passed if type(each) is str] == ["src", "dst"] and passed[0] == "src":
            last, vars(run)["between"] = passed.index("dst"), between
        return run


def in_turn(steps: Sequence[Run]) -> Run:
    def run(tensors: Mapping[str, Tensor]) -> None:
        for step in steps:
            step(tensors)

    return steps[0] if len(steps) == 1 else run


def with_scratch(steps: Sequence[Run], **nbytes: int) -> Run:
    """In turn, with more tensors of these names and sizes, which each call allocates. They have only addresses."""
    *offsets, total = accumulate((-(-size // 64) * 64 for size in nbytes.values()), initial=0)
    places = list(zip(nbytes, offsets, strict=True))
    whole, part = MemoryDesc((total,), DataType.u8), MemoryDesc((0,), DataType.u8)

    def run(tensors: Mapping[str, Tensor]) -> None:
        block, tensors = allocate(whole, "cpu"), dict(tensors)
        for name, offset in places:
            tensors[name] = block._as(part, offset)
        for step in steps:
            step(tensors)

    return run


def renamed(run: Run, **names: str) -> Run:
    """Each of its arguments is the tensor that is named here."""
    return lambda tensors: run({own: tensors[name] for own, name in names.items()})
