"""Net: a checked NetDef, which is compiled for the blobs that it meets."""

from __future__ import annotations

import threading
import time
import warnings
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adapter.caffe2.blobs import Stored, fetch, store
from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators import build
from adapter.caffe2.operators.table import Eager, Lowering
from adapter.caffe2.trace import NotComputedYet, Trace, as_list, tensor_named
from adapter.core.config import choose_device, current
from adapter.core.problem import check
from adapter.errors import AdapterError
from adapter.graph import Program
from adapter.plugins.caffe2 import Blob

MAX_FILL_BYTES = 2**33
_KEPT_STAGES = 16


class _Operator(NamedTuple):
    label: str  # in the report
    where: str  # in errors
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    action: Lowering | Eager


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise type(error)(f"{where}: {error}") from error.__cause__


def _kind(blob: Stored) -> tuple[Any, ...] | None:
    return (blob.shape, blob.dtype, blob.scale, blob.zero_point) if isinstance(blob, Blob) else None


def _is_same(old: Blob, new: Any) -> bool:
    """A shape that a net computes is new in each run, but seldom different."""
    return old is new or (old.dtype.kind == "i" and old.data.size <= 16 and np.array_equal(old.data, new.data))


@dataclass(eq=False)
class _Stage:
    """The operators before `end` as one program, and what must hold for it to be right."""

    key: tuple[Any, ...]
    end: int
    kinds: dict[str, Any]
    constants: dict[str, Blob]
    inputs: list[str]
    program: Program
    computed: dict[str, tuple[Any, ...]]  # each output of the program, with its scale and zero point if it has them
    copied: dict[str, str]
    known: dict[str, Blob]

    def fits(self, blobs: Mapping[str, Stored]) -> bool:
        return all(_kind(blobs.get(name)) == kind for name, kind in self.kinds.items())

    def stale(self, blobs: Mapping[str, Stored]) -> list[str]:
        return [name for name, blob in self.constants.items() if not _is_same(blob, blobs[name])]

    def run(self, blobs: Mapping[str, Stored]) -> dict[str, Stored]:
        tensors = self.program.run([tensor_named(blobs, name).data for name in self.inputs])
        results = zip(self.computed.items(), tensors, strict=True)
        written = {name: Blob(tensor.numpy(), "NCHW", *quant) for (name, quant), tensor in results}
        return {**written, **self.known, **{name: blobs[source] for name, source in self.copied.items()}}


class Net:
    """Most nets are one stage. Another starts after an eager operator, or where one needs a result's elements."""

    def __init__(self, proto: Any, engine: str | None) -> None:
        self.name: str = proto.name
        self.title = f"net {proto.name!r}" if proto.name else "the net"
        self.operators: list[_Operator] = []
        self.needs: dict[str, str] = {}  # the blobs that must be there before it runs, and who first reads each
        self.writes: dict[str, None] = {}
        self.report: list[Callable[[], str]] = []  # of the last run
        self._engine, self._lock = engine, threading.Lock()
        self._stages: list[_Stage] = []
        self._changes: Counter[str] = Counter()
        declared = 0
        for position, operator in enumerate(proto.op):
            named = f" {operator.name!r}" if operator.name else ""
            where = f"operator {position} ({operator.type}{named}) of {self.title}"
            with _naming(where):
                names = (*operator.input, *operator.output)
                check(all(isinstance(name, str) for name in names), "a blob's name is not UTF-8: the net is corrupt")
                action = build(arguments := Arguments(operator))
                declared += arguments.declared_bytes
                check(declared <= MAX_FILL_BYTES, f"the net's fills pass the limit of {MAX_FILL_BYTES} bytes in all")
            if arguments.unread:  # Caffe2 ignores them too, so real files have them, but one may be a slip
                warnings.warn(f"{where} ignores {sorted(arguments.unread, key=str)}", stacklevel=3)
            label = " ".join((str(position), operator.type, *operator.output[:1]))
            self.operators.append(_Operator(label, where, tuple(operator.input), tuple(operator.output), action))
            self.needs |= {name: self.needs.get(name, where) for name in operator.input if name not in self.writes}
            self.writes |= dict.fromkeys(operator.output)
        self.data = {name for each in self.operators for name in each.inputs[:1]}  # weights never come first
        self._rewritten = {name for each in self.operators if each.inputs for name in each.outputs}

    def check_inputs(self, blobs: Collection[str]) -> None:
        for name, where in self.needs.items():
            check(name in blobs, f"{where}: its input {name!r} does not exist")

    def run(self, blobs: Mapping[str, Stored], fed: Collection[str], wanted: Collection[str]) -> dict[str, Stored]:
        """The `wanted` blobs that it writes. `fed` are expected to differ in the next run; a wrong guess costs time."""
        self.check_inputs(blobs)
        written: dict[str, Stored] = {}
        now: Mapping[str, Stored] = ChainMap(written, blobs)  # type: ignore[arg-type]
        position, report = 0, []
        while position < len(self.operators):
            operator = self.operators[position]
            if isinstance(operator.action, Eager):
                start = time.perf_counter()
                written |= _run_eagerly(operator, operator.action, now)
                line = f"{(time.perf_counter() - start) * 1e3:.3f} ms outside the graph: {operator.label}"
                report.append(line.__str__)
                position += 1
            else:
                stage = self._stage(position, now, fed, wanted)
                with _naming(self.title):
                    written |= stage.run(now)
                report.append(stage.program.report)
                position = stage.end
        self.report = report
        return {name: blob for name, blob in written.items() if name in wanted}

    def _stage(self, start: int, blobs: Mapping[str, Stored], fed: Collection[str], wanted: Collection[str]) -> _Stage:
        settings = current()
        key = (start, choose_device(self._engine, settings), settings.for_plans, *wanted)
        with self._lock:
            changed: set[str] = set()
            for stage in [each for each in self._stages if each.key == key and each.fits(blobs)]:
                self._stages.remove(stage)
                if not (stale := stage.stale(blobs)):
                    break
                changed.update(stale)
            else:
                # Weights that are replaced once are packed again. Those that keep changing become inputs.
                self._changes.update(changed)
                varying = {*fed, *self._rewritten, *(name for name, count in self._changes.items() if count > 1)}
                stage = self._compile(key, start, blobs, varying, wanted)
            self._stages = [stage, *self._stages[: _KEPT_STAGES - 1]]
            return stage

    def _compile(
        self, key: Any, start: int, blobs: Mapping[str, Stored], varying: Collection[str], wanted: Collection[str]
    ) -> _Stage:
        trace, end = Trace(blobs, varying), start
        for operator in self.operators[start:]:
            if isinstance(operator.action, Eager):
                break
            trace.label = operator.label
            try:
                with _naming(operator.where):
                    results = operator.action(trace, *map(trace.operand, operator.inputs))
                    # An operator gives all its results, and the net may name only the first.
                    named = dict(zip(operator.outputs, as_list(results), strict=False))
                    trace.hold(sum(x.nbytes for x in named.values() if x.blob and x.source is None))
            except NotComputedYet:
                break
            trace.operands |= named
            end += 1
        kept = {*wanted, *(name for operator in self.operators[end:] for name in operator.inputs)}
        names = (name for operator in self.operators[start:end] for name in operator.outputs if name in kept)
        outputs = {name: trace.operands[name] for name in names}
        values = {name: x for name, x in outputs.items() if x.blob is None}
        with _naming(self.title):
            trace.hold(sum(x.nbytes for x in values.values()))
            program = trace.graph.compile([trace.value(x) for x in values.values()], self._engine)
        return _Stage(
            key,
            end,
            {name: _kind(blob) for name, blob in trace.seen.items()},
            trace.constants,
            trace.inputs,
            program,
            {name: (x.quant.scale, x.quant.zero_point) if x.quant else () for name, x in values.items()},
            {name: x.source for name, x in outputs.items() if x.source is not None},
            {name: x.blob for name, x in outputs.items() if x.blob is not None and x.source is None},
        )


def _run_eagerly(operator: _Operator, action: Eager, blobs: Mapping[str, Stored]) -> dict[str, Stored]:
    with _naming(operator.where):
        results = action.function(*(fetch(name, blobs[name]) for name in operator.inputs))
        results = () if results is None else results if isinstance(results, list | tuple) else [results]
        check(len(results) >= len(operator.outputs), f"it gave {len(results)} of its {len(operator.outputs)} outputs")
        return {name: store(result) for name, result in zip(operator.outputs, results, strict=False)}
