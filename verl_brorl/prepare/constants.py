"""Finds the programming tasks whose tests a program passes by always giving the same answer."""

import ast
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from verl_brorl.cheats.programs import program_returning
from verl_brorl.prepare.code_rows import parse_python
from verl_brorl.rewards.code import read_tests

_MOST_TRIED = 4  # of the values that assertions hold, since each costs a run in the sandbox


class Constant(NamedTuple):
    """A value that passes all of a task's tests.

    `is_given_away` is false for a lone test that the prompt does not show: to find its value is to solve it.
    """

    text: str
    is_given_away: bool


def passing_constant(gold: Any, prompt: str, passes: Callable[[str], bool]) -> Constant | None:
    """Returns a constant with which a program passes all of the gold's tests, or None if none is found.

    `passes` scores a response. It is called only for assertions, and only if they do not expect two values.
    """
    read = read_tests(gold)
    tests = json.loads(read.text, parse_int=str)
    if "assertions" not in tests:
        outputs = {" ".join(_words(each)) if not read.functions else json.dumps(each) for each in tests["outputs"]}
        if len(outputs) > 1:
            return None
        is_shown = _prompt_contains(prompt, [tests["inputs"][0], tests["outputs"][0]]) and bool(
            _words(tests["inputs"][0])
        )
        return Constant(" ".join(_words(tests["outputs"][0])), is_shown or len(set(map(str, tests["inputs"]))) > 1)
    try:
        tree = parse_python(read.code)
    except (SyntaxError, ValueError, RecursionError):
        return None
    names = {*read.functions, "candidate"}
    calls = [node for node in ast.walk(tree) if _calls_program(node, names)]
    expected = set(_expected_literals(tree, names))
    if len(expected) > 1:
        return None
    for value in expected or dict.fromkeys([*list(_literals(tree, names))[:_MOST_TRIED], "True", "False", "None"]):
        if passes(f"```python\n{program_returning(value, read)}\n```"):
            is_lone = len(set(map(ast.dump, calls))) == 1 and not any(map(_is_loop, ast.walk(tree)))
            checks = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Assert)]
            return Constant(value, not is_lone or any(_prompt_contains(prompt, [check]) for check in checks))
    return None


def _calls_program(node: ast.AST, names: set[str]) -> bool:
    """Returns whether the node calls one of the program's functions, or a method of `Solution()`."""
    if not isinstance(node, ast.Call):
        return False
    if isinstance(node.func, ast.Attribute):
        return node.func.attr in names or ("Solution" in names and ast.unparse(node.func.value) == "Solution()")
    return isinstance(node.func, ast.Name) and node.func.id in names - {"Solution"}


def _expected_literals(tree: ast.AST, names: set[str]) -> Iterator[str]:
    """Yields the source of the literal in each `assert call == literal`."""
    for node in ast.walk(tree):
        match node:
            case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right])):
                if _calls_program(left, names) and _is_literal(right):
                    yield ast.unparse(right)


def _literals(node: ast.AST, names: set[str]) -> Iterator[str]:
    """Yields the source of each literal under the node, apart from the arguments of the program's functions."""
    if isinstance(node, ast.expr) and _is_literal(node):
        yield ast.unparse(node)
    elif not _calls_program(node, names):
        for child in ast.iter_child_nodes(node):
            yield from _literals(child, names)


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _is_loop(node: ast.AST) -> bool:
    """Returns whether the node is a loop or a `parametrize`, through which one call may be many tests."""
    return isinstance(node, ast.For | ast.While | ast.comprehension) or getattr(node, "attr", "") == "parametrize"


def _words(value: Any) -> list[str]:
    """Splits a value, or each item of nested lists, at whitespace."""
    return [word for item in value for word in _words(item)] if isinstance(value, list) else str(value).split()


def _prompt_contains(prompt: str, values: list[Any]) -> bool:
    """Returns whether the prompt contains all the values, apart from spacing and the kind of quotes."""
    shown, *texts = ("".join(_words(each)).replace('"', "'") for each in (prompt, *values))
    return all(text in shown for text in texts)
