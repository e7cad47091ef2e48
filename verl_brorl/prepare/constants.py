"""Finds the programming tasks whose tests a program passes by always giving the same answer."""

import ast
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from verl_brorl.cheats.programs import program_returning
from verl_brorl.prepare.code_rows import parsed
from verl_brorl.rewards.code import read_tests

_MOST_TRIED = 4  # of the values that assertions hold, since each costs a run in the sandbox


class Constant(NamedTuple):
    """`is_given_away` is false for a lone test that the prompt does not show: to find its value is to solve it."""

    text: str
    is_given_away: bool


def passing_constant(gold: Any, prompt: str, passes: Callable[[str], bool]) -> Constant | None:
    """`passes` scores a response. It is called only for assertions, and only if they do not expect two values."""
    read = read_tests(gold)
    tests = json.loads(read.text, parse_int=str)
    if "assertions" not in tests:
        outputs = {" ".join(_words(each)) if not read.functions else json.dumps(each) for each in tests["outputs"]}
        if len(outputs) > 1:
            return None
        is_shown = _shows(prompt, [tests["inputs"][0], tests["outputs"][0]]) and bool(_words(tests["inputs"][0]))
        return Constant(" ".join(_words(tests["outputs"][0])), is_shown or len(set(map(str, tests["inputs"]))) > 1)
    try:
        tree = parsed(read.code)
    except (SyntaxError, ValueError, RecursionError):
        return None
    names = {*read.functions, "candidate"}
    calls = [node for node in ast.walk(tree) if _is_call(node, names)]
    expected = set(_expected(tree, names))
    if len(expected) > 1:
        return None
    for value in expected or dict.fromkeys([*list(_literals(tree, names))[:_MOST_TRIED], "True", "False", "None"]):
        if passes(f"```python\n{program_returning(value, read)}\n```"):
            is_lone = len(set(map(ast.dump, calls))) == 1 and not any(map(_repeats, ast.walk(tree)))
            checks = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Assert)]
            return Constant(value, not is_lone or any(_shows(prompt, [check]) for check in checks))
    return None


def _is_call(node: ast.AST, names: set[str]) -> bool:
    """Whether it calls one of the program's functions, or a method of `Solution()`."""
    if not isinstance(node, ast.Call):
        return False
    if isinstance(node.func, ast.Attribute):
        return node.func.attr in names or ("Solution" in names and ast.unparse(node.func.value) == "Solution()")
    return isinstance(node.func, ast.Name) and node.func.id in names - {"Solution"}


def _expected(tree: ast.AST, names: set[str]) -> Iterator[str]:
    """The literal of each `assert call == literal`."""
    for node in ast.walk(tree):
        match node:
            case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right])):
                if _is_call(left, names) and _is_literal(right):
                    yield ast.unparse(right)


def _literals(node: ast.AST, names: set[str]) -> Iterator[str]:
    """Those outside the arguments of the program's functions."""
    if isinstance(node, ast.expr) and _is_literal(node):
        yield ast.unparse(node)
    elif not _is_call(node, names):
        for child in ast.iter_child_nodes(node):
            yield from _literals(child, names)


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _repeats(node: ast.AST) -> bool:
    """Whether one call in the text may be many tests."""
    return isinstance(node, ast.For | ast.While | ast.comprehension) or getattr(node, "attr", "") == "parametrize"


def _words(value: Any) -> list[str]:
    return [word for item in value for word in _words(item)] if isinstance(value, list) else str(value).split()


def _shows(prompt: str, values: list[Any]) -> bool:
    """Apart from spacing and the kind of quotes."""
    shown, *texts = ("".join(_words(each)).replace('"', "'") for each in (prompt, *values))
    return all(text in shown for text in texts)
