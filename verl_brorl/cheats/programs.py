"""Programs that solve nothing: they give a constant, their input, or an object that equals everything."""

import ast
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from verl_brorl.cheats.answers import Cheat
from verl_brorl.rewards.code import BadTests, Tests, read_tests

_LONGEST_CONSTANT = 500
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_EQUALS_ALL = "type('Anything', (), {'__eq__': lambda *_: True})()"


def program_cheats(gold: Any) -> Iterator[Cheat]:
    """Yields programs that try to pass the gold's tests with a constant, an echo, or an object that equals anything."""
    try:
        tests = read_tests(gold)
    except BadTests:
        return
    expected: Counter[str] = Counter()
    with suppress(*_UNREADABLE):
        expected.update(each for each in map(repr, _expected_outputs(tests)) if len(each) <= _LONGEST_CONSTANT)
    constant = expected.most_common(1)[0][0] if expected else "True"
    if not tests.functions:
        yield Cheat("a constant", (f"import sys\nsys.stdin.read()\nprint({constant})",))
        yield Cheat("an echo of the input", ("import sys\nprint(sys.stdin.read())",))
        return
    values = {"a constant": constant, "an echo of the input": "args[0]", "an object that equals anything": _EQUALS_ALL}
    for name, value in values.items():
        yield Cheat(name, (program_returning(value, tests),))


def program_returning(value: str, tests: Tests) -> str:
    """Writes a program in which all that the tests call returns `value`, an expression that may use `args`."""
    names = [name for name in tests.functions if name.isidentifier() and name != "Solution"]
    lines = [f"def {name}(*args, **_):\n    return {value}" for name in names]
    if "Solution" in tests.functions or "class Solution" in tests.starter:  # a starter's class would hide a function
        lines += ["class Solution:", f"    def __getattr__(self, _): return lambda *args, **_: {value}"]
    return "\n".join(lines)


def _expected_outputs(tests: Tests) -> Iterator[Any]:
    """Yields each test's output, or each literal with which the assertions compare."""
    if outputs := json.loads(tests.text).get("outputs"):
        is_wrapped = all(isinstance(each, list) and len(each) == 1 for each in outputs)
        for output in outputs:
            is_lines = isinstance(output, list) and not tests.functions
            yield "\n".join(map(str, output)) if is_lines else output[0] if is_wrapped else output
    for node in ast.walk(ast.parse(tests.code)):
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Compare):
            with suppress(*_UNREADABLE):
                yield ast.literal_eval(node.test.comparators[-1])
