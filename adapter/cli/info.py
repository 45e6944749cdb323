"""Show the engines, the plugins, and each setting with where it came from."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import adapter
from adapter.cli.text import print_table
from adapter.core.config import KEYS, current
from adapter.core.registry import registry


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(arguments: Namespace) -> None:
    settings, known = current(), registry()
    sections: dict[str, list[tuple[object, ...]]] = {
        "engines": [(kind, _state(engine)) for kind, engine in known.engines.items()],
        "plugins": list(known.status.items()),
        "settings": [(key, getattr(settings, key), settings.origins.get(key, "default")) for key in KEYS],
    }
    print(f"adapter {adapter.__version__}")
    for title, rows in sections.items():
        print(f"\n{title}")
        print_table(rows)


def _state(engine: adapter.Engine) -> str:
    try:
        reason = engine.unavailable(engine.kind)
        return f"unavailable: {reason}" if reason else engine.describe()
    except adapter.EngineUnavailable as error:
        return f"unavailable: {error}"
