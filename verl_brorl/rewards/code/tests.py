"""The gold of a code row: its tests, as JSON.

They are `inputs` and `outputs`, with `fn_name` for calls, as in APPS. Or they are `assertions` that call the
`functions` of the program, perhaps with `starter` code for both sides and `setup` code for the tests.
"""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from verl_brorl.rewards.golds import only_gold

_KEY = re.compile(r'\s*\{.{0,200}?"(?:inputs|outputs|fn_name|assertions)"\s*:', re.S)


class Tests(NamedTuple):
    text: str
    size: int
    starter: str
    functions: tuple[str, ...]  # what the program must define, or none for a script
    code: str  # the assertions and their setup


class BadTests(Exception):
    """The message is a short reason."""


def are_tests(gold: Any) -> bool:
    gold = only_gold(gold)
    if isinstance(gold, dict):
        return "inputs" in gold or "assertions" in gold
    return isinstance(gold, str) and bool(_KEY.match(gold))


def read_tests(gold: Any) -> Tests:
    gold = only_gold(gold)
    return _read(gold if isinstance(gold, str) else json.dumps(gold, default=lambda array: array.tolist()))


@lru_cache(maxsize=8)  # a prompt's rollouts come together, and its tests may be megabytes
def _read(text: str) -> Tests:
    try:
        tests = json.loads(text, parse_int=str)  # Python refuses the longest integers
    except (ValueError, RecursionError) as error:
        raise BadTests("not valid JSON") from error
    keys = ("assertions", "functions") if isinstance(tests, dict) and "assertions" in tests else ("inputs", "outputs")
    if not isinstance(tests, dict) or not all(isinstance(tests.get(key), list) and tests[key] for key in keys):
        raise BadTests("without tests")
    if keys[0] == "inputs" and len(tests["inputs"]) != len(tests["outputs"]):
        raise BadTests("a list of inputs with another number of outputs")
    functions = tests["functions"] if "assertions" in tests else filter(None, [tests.get("fn_name")])
    code = "\n".join(map(str, [tests.get("setup", ""), *tests.get("assertions", ())]))
    return Tests(text, len(tests[keys[0]]), tests.get("starter") or "", tuple(map(str, functions)), code)
