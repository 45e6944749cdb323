"""The `adapter` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import adapter
from adapter.cli import convert, explain, info, layout, run

_COMMANDS = {"info": info, "convert": convert, "explain": explain, "layout": layout, "run": run}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="adapter", description=adapter.__doc__)
    parser.add_argument("--version", action="version", version=f"adapter {adapter.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough; Python would complain again as it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (adapter.AdapterError, OSError, MemoryError) as error:
        message = " ".join(str(error).split()) or "out of memory"
        print(f"adapter {arguments.command}: {message}", file=sys.stderr)
        return 1
    return 0
