"""A programming task, in the layout of a public set, becomes a prompt, tests as its gold, and solutions."""

import ast
import base64
import builtins
import json
import pickletools
import re
import warnings
import zlib
from typing import Any, NamedTuple

from verl_brorl.files.reading import MAX_RECORD_CHARS, Record
from verl_brorl.text.cells import as_list, decoded, is_blank

_SOLUTIONS_TRIED = 5  # APPS has hundreds for some problems, and each is run to see whether it may be an expert
_STDIN = "Read the input from standard input, and print the output."


class Unusable(Exception):
    """The message says why the row is dropped."""


class Task(NamedTuple):
    question: str
    tests: str
    solutions: list[str]
    columns_read: tuple[str, ...] = ()  # those of its solutions that would otherwise be taken for traces


def read_task(cells: Record) -> Task | None:
    """None if the row is in none of the layouts."""
    for columns, read in _LAYOUTS.items():
        if cells.keys() >= set(columns):
            try:
                task = read(cells)
            except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError, zlib.error) as error:
                raise Unusable("its tests or solutions cannot be read") from error
            return task._replace(solutions=[_block(each) for each in task.solutions[:_SOLUTIONS_TRIED] if each])
    return None


def _block(code: str) -> str:
    return "```python\n" + code.replace("\r\n", "\n").strip("\n").rstrip() + "\n```"


def _text(cells: Record, *names: str) -> str:
    return next((str(cells[name]) for name in names if not is_blank(cells.get(name))), "")


def _human_eval(cells: Record) -> Task:
    starter, test = cells["prompt"], cells["test"]
    # HumanEval-X names none. As in HumanEval, it is the prompt's last function.
    name = _text(cells, "entry_point") or ["", *re.findall(r"^def (\w+)", starter, re.M)][-1]
    if not (entry := re.fullmatch(r"(\w+)(\(\)\.\w+)?", name)):
        raise Unusable("its entry_point names neither a function nor a method such as Solution().twoSum")
    if re.search(r"^def check\(", test, re.M) and not re.search(r"^check\(", test, re.M):
        test += f"\ncheck({name})"
    if entry[2]:  # in LeetCodeDataset the prompt holds only imports and helpers, of which few need this package
        starter = re.sub(r"(?m)^from sortedcontainers import .*", r"try: \g<0>\nexcept ImportError: pass", starter)
        question = _text(cells, "query") or _with_interface(_text(cells, "problem_description"), cells, name)
        solution = _text(cells, "completion")
    else:
        question = f"Complete this Python function.\n\n{_block(starter)}"
        solution = (body := _text(cells, "canonical_solution")) and starter + body
    tests = json.dumps({"assertions": [test], "functions": [entry[1]], "starter": starter})
    return Task(question, tests, [solution], ("completion",) if entry[2] else ())


def _mbpp(cells: Record) -> Task:
    shown, solution = as_list(cells["test_list"]), _text(cells, "code")
    if shown and all(isinstance(test, dict) and test.keys() >= {"input", "output"} for test in shown):
        return _input_output_objects(cells, shown)
    if not shown or not all(isinstance(test, str) for test in shown):
        raise Unusable("its test_list must hold assertions, or objects with an input and an output")
    assertions = shown + _lines(cells.get("challenge_test_list"))
    setup = "\n".join([*_lines(cells.get("test_imports")), _text(cells, "test_setup_code")]).strip()
    code = "\n".join([setup, *assertions])
    with warnings.catch_warnings(action="ignore"):  # of bad escapes in their strings
        nodes, defined = list(ast.walk(ast.parse(code))), ast.parse(solution).body
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    if called & {node.name for node in defined if isinstance(node, ast.ClassDef)} - {"Solution"}:
        raise Unusable("its tests build objects of the program's own classes")
    own = {node.name for node in defined if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= set(re.findall(r"(?m)^(\w+) *= *lambda", solution))
    bound = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    named = {node.id for node in nodes if isinstance(node, ast.Name)}  # as in map(twice, ...)
    functions = own & (called | named - bound) if solution else called - bound - set(dir(builtins))
    tests = {"assertions": assertions, "functions": sorted(functions), "setup": f"import math, sys\n{setup}"}
    # The first test shows the function's name. With all of them, a table of three answers would pass.
    question = f"{_text(cells, 'text', 'prompt')}\n\nYour code must pass tests such as:\n\n{_block(shown[0])}"
    return Task(question if _text(cells, "text", "prompt") else "", json.dumps(tests), [solution])


def _input_output_objects(cells: Record, cases: list[Record]) -> Task:
    """MapCoder's form of APPS, in which an output is a list of the accepted ones."""
    outputs = [case["output"] if isinstance(case["output"], list) else [case["output"]] for case in cases]
    if any(len(set(accepted)) != 1 for accepted in outputs):
        raise Unusable("a test in its test_list has several right outputs, or none")
    if re.search(r"^\s*(?:def|class) ", _text(cells, "starter_code"), re.M):
        raise Unusable("its tests do not name the method to call")
    tests = {"inputs": [case["input"] for case in cases], "outputs": [accepted[0] for accepted in outputs]}
    question = _text(cells, "description", "question", "problem", "text", "prompt")
    return Task(_with_interface(question, cells, None), json.dumps(tests), [])


def _lines(cell: Any) -> list[str]:
    return [] if is_blank(cell) or cell == "[]" else as_list(cell)


def _apps(cells: Record) -> Task:
    tests = cells["input_output"]
    if is_blank(tests):
        raise Unusable("it has no tests")
    tests = tests if isinstance(tests, str) else json.dumps(tests)
    name = json.loads(tests, parse_int=str).get("fn_name")
    if not name and "class Solution" in _text(cells, "starter_code"):
        raise Unusable("its tests do not name the method to call")
    solutions = _lines(decoded(cells.get("solutions")))
    return Task(_with_interface(_text(cells, "question", "problem", "prompt"), cells, name), tests, solutions)


def _live_code_bench(cells: Record) -> Task:
    cases = _cases(cells["public_test_cases"]) + _cases(cells.get("private_test_cases"))
    metadata = decoded(cells.get("metadata") or {}, any_json=True)
    tests: Record = {"fn_name": name} if (name := metadata.get("func_name")) else {}
    tests |= {"inputs": [case["input"] for case in cases], "outputs": [case["output"] for case in cases]}
    return Task(_with_interface(_text(cells, "question_content"), cells, name), json.dumps(tests), [])


def _cases(cell: Any) -> list[Record]:
    if is_blank(cell) or not isinstance(cell, str):
        return cell or []
    if not cell.lstrip().startswith("["):
        unpacker = zlib.decompressobj()
        pickled = unpacker.decompress(base64.b64decode(cell), MAX_RECORD_CHARS)
        if unpacker.unconsumed_tail:
            raise Unusable(f"its tests are over {MAX_RECORD_CHARS:,} characters")
        # The pickle is only read, never loaded, and may hold nothing but one text.
        framing = re.compile("PROTO|FRAME|MEMOIZE|STOP|.*PUT")
        ((kind, cell),) = (
            (op.name, value) for op, value, _ in pickletools.genops(pickled) if not framing.match(op.name)
        )
        if "UNICODE" not in kind:
            raise ValueError(kind)
    return json.loads(cell)


def _with_interface(question: str, cells: Record, function: str | None) -> str:
    if starter := _text(cells, "starter_code"):
        interface = f"Start from this code:\n\n{_block(starter)}" + ("" if function else f"\n\n{_STDIN}")
    else:
        interface = f"Write a function named `{function}`." if function else _STDIN
    return f"{question.strip()}\n\n{interface}" if question else ""


_LAYOUTS = {
    ("prompt", "entry_point", "test"): _human_eval,
    ("prompt", "canonical_solution", "test"): _human_eval,
    ("test_list",): _mbpp,
    ("input_output",): _apps,
    ("question_content", "public_test_cases"): _live_code_bench,
}
