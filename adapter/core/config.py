"""Settings. A call's argument beats the context, then the environment, then adapter.toml, then the default."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from adapter.core import registry
from adapter.core.problem import check, one_of
from adapter.errors import InvalidArgument

ISAS = ("avx512", "avx2", "portable")
MAX_THREADS = 256
_MAX_FILE_BYTES = 1 << 16
_SWITCH = {**dict.fromkeys(("1", "true", "yes", "on"), True), **dict.fromkeys(("0", "false", "no", "off"), False)}


@dataclass(frozen=True, slots=True)
class Settings:
    threads: int
    engine: str = "any"
    isa: str = "any"
    impl: str = "any"
    verbose: bool = False
    origins: Mapping[str, str] = field(default_factory=dict)

    @property
    def for_plans(self) -> tuple[str, str, int]:
        """What a plan depends on, besides its problem and device. Its tasks are cut to suit the threads."""
        return self.isa, self.impl, self.threads

    def updated(self, values: Mapping[str, Any], origin: str) -> Settings:
        try:
            parsed = {key: _PARSERS[_known(key)](str(value).strip()) for key, value in values.items()}
        except InvalidArgument as error:
            raise InvalidArgument(f"{origin}: {error}") from None
        return replace(self, **parsed, origins={**self.origins, **dict.fromkeys(parsed, origin)})


def _threads(text: str) -> int:
    valid = text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_THREADS
    check(valid, f"threads must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def _engine(text: str) -> str:
    name = text if text.partition(":")[0] in registry.registry().engines else text.lower()
    if name != "any":
        registry.engine_of(name)
    return name


def implementation_name(text: str) -> str:
    """A known name, such as "tiled:avx2", or the part of one before the colon."""
    names = {each.name for each in registry.registry().implementations}
    if isinstance(text, str) and text in names:
        return text
    families = sorted({"any", *(name.partition(":")[0] for name in names)})
    for spelling in (text, str(text).lower()):
        if spelling in (*names, *families):
            return spelling
    raise InvalidArgument(f"unknown impl {text!r}: choose from {', '.join(families)}")


_PARSERS: dict[str, Callable[[str], Any]] = {
    "engine": _engine,
    "isa": lambda text: one_of("isa", text.lower(), ("any", *ISAS)),
    "threads": _threads,
    "impl": implementation_name,
    "verbose": lambda text: _SWITCH[one_of("verbose", text.lower(), _SWITCH)],
}
KEYS = tuple(_PARSERS)


def _nearest(key: str, keys: tuple[str, ...]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(key, keys, 1, 0.75)), None)


def _known(key: str) -> str:
    if key in KEYS:
        return key
    hint = f"did you mean {near!r}?" if (near := _nearest(key, KEYS)) else f"choose from {', '.join(KEYS)}"
    raise InvalidArgument(f"unknown setting {key!r}: {hint}")


def _read_file(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        check(len(raw) <= _MAX_FILE_BYTES, f"it is past the limit of {_MAX_FILE_BYTES} bytes")
        table = tomllib.loads(raw.decode("utf-8-sig"))
        values = {key.lower(): value for key, value in table.items()}
        check(len(values) == len(table), "a setting appears twice, in different letter cases")
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"cannot read {path} as UTF-8 TOML: {error}") from None
    return values


def _usable_processors() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):  # cgroup v2, v1
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
        except (OSError, ValueError):  # no such controller, or no quota
            continue
        count = min(count, max(1, quota // period)) if quota > 0 else count
    return min(count, MAX_THREADS)


@cache
def _process_settings() -> Settings:
    """The file and the environment, read once."""
    settings = Settings(_usable_processors())
    named = os.environ.get("ADAPTER_CONFIG")
    path = Path(named or "adapter.toml").absolute()
    if named or path.exists():
        settings = settings.updated(_read_file(path), str(path))
    for variable, value in os.environ.items():
        key = variable.removeprefix("ADAPTER_").lower()
        if not variable.startswith("ADAPTER_") or key == "config" or not value:
            continue
        if key in KEYS:
            settings = settings.updated({key: value}, variable)
        elif near := _nearest(key, (*KEYS, "config")):  # other programs use this prefix too
            raise InvalidArgument(f"unknown setting {variable}: did you mean ADAPTER_{near.upper()}?")
    return settings


_context: ContextVar[Settings | None] = ContextVar("adapter settings", default=None)


def current() -> Settings:
    return _context.get() or _process_settings()


@contextmanager
def config(**settings: Any) -> Iterator[None]:
    """Set engine, isa, threads, impl or verbose for this thread or task, within a `with` block."""
    given = {key: value for key, value in settings.items() if value is not None or key not in KEYS}
    token = _context.set(current().updated(given, "adapter.config"))
    try:
        yield
    finally:
        _context.reset(token)


def _device(name: str) -> str:
    """Not cached: a kind stands for the caller's current device."""
    engine = registry.available_engine(name)
    return engine.default_device() if name in (engine.kind, "cpu:0") else name


def choose_device(engine: str | None, settings: Settings, data_on: str = "cpu") -> str:
    """The device that a call runs on."""
    name = settings.engine if engine is None else engine
    if not isinstance(name, str):
        raise InvalidArgument(f"engine must be a name such as 'cpu', not {name!r}")
    return data_on if name == "any" or name == data_on.partition(":")[0] else _device(_engine(name))
