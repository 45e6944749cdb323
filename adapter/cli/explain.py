"""List a problem's implementations in order, and why any refuses it."""

from __future__ import annotations

import ast
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

import adapter
from adapter.cli.text import parse_desc, print_table
from adapter.core.problem import check, one_of

_WORDS = {"true": True, "false": False, "none": None}


def _problems() -> dict[str, type[adapter.Problem]]:
    exported = [each for each in map(vars(adapter).get, adapter.__all__) if isinstance(each, type)]
    return {cls.__name__.lower(): cls for cls in exported if issubclass(cls, adapter.Problem) and is_dataclass(cls)}


def _fields(problem: Any) -> dict[str, Field[Any]]:
    return {field.name: field for field in fields(problem) if field.init and not field.name.startswith("_")}


def _is_required(field: Field[Any]) -> bool:
    return field.default is MISSING and field.default_factory is MISSING


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("problem", type=lambda name: name.lower().replace("_", "").replace("-", ""))
    parser.add_argument("fields", nargs="+", metavar="FIELD=VALUE", help="a tensor is SHAPE[:DTYPE[:FORMAT]]")
    parser.add_argument("--direction", default="forward_inference", help="such as forward_training or backward")
    parser.add_argument("--engine", help="such as cpu")
    lines = ["example:", "  adapter explain pooling src=1x64x56x56:f32:nhwc algorithm=max kernel=3,2", "", "problems:"]
    for name, problem in _problems().items():
        names = (key if _is_required(field) else f"[{key}]" for key, field in _fields(problem).items())
        lines.append(f"  {name}: {' '.join(names)}")
    parser.epilog, parser.formatter_class = "\n".join(lines), RawDescriptionHelpFormatter


def run(arguments: Namespace) -> None:
    problems = _problems()
    problem = _build(problems[one_of("problem", arguments.problem, problems)], arguments.fields)
    answers = adapter.explain(problem, arguments.direction, arguments.engine)
    print(problem)
    print_table([(name, "accepts" if refusal is None else f"refuses: {refusal}") for name, refusal in answers])
    if any(refusal is None for _, refusal in answers):
        chosen = adapter.primitive(problem, arguments.direction, arguments.engine)
        print(f"{arguments.direction} runs on {chosen.impl}")
        print_table(list(chosen.descs.items()))


def _build(problem: type[adapter.Problem], assignments: list[str]) -> adapter.Problem:
    known, values = _fields(problem), {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        check(equals, f"expected FIELD=VALUE, not {assignment!r}")
        name = one_of("field", name.replace("-", "_"), known)
        check(name not in values, f"{name} is given twice")
        values[name] = _value(name, str(known[name].type), text)
    missing = [name for name, field in known.items() if _is_required(field) and name not in values]
    check(not missing, f"{problem.__name__} needs {', '.join(f'{name}=' for name in missing)}")
    return problem(**values)


def _value(name: str, annotation: str, text: str) -> Any:
    if annotation == "bool":
        return text.lower() == "1" or one_of(name, text.lower(), ("true", "false", "1", "0")) == "true"
    if "[MemoryDesc" in annotation:
        return tuple(map(parse_desc, text.split("+")))
    if "MemoryDesc" in annotation:
        return parse_desc(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError):
        return _WORDS.get(text.lower(), text)
