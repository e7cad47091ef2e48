"""A programming task, in the layout of a public set, becomes a prompt, tests as its gold, and solutions."""

import ast
import base64
import builtins
import json
import pickletools
import re
import textwrap
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from verl_brorl.files.reading import MAX_RECORD_CHARS, Record
from verl_brorl.rewards.code import read_tests
from verl_brorl.text.cells import as_list, is_blank, parse_cell
from verl_brorl.text.turns import json_or_text

_SOLUTIONS_TRIED = 5  # APPS has hundreds for some problems, and each is run to see whether it may be an expert
_STDIN = "Read the input from standard input, and print the output."

_ASSERTS = re.compile(r"(?:^|[:;])[ \t]*(?:assert[ (]|self\.assert|with pytest\.raises)", re.M)
_PAIR = ("input", "output")
_INPUT_KEYS = ("input", "inputs", "stdin")
_OUTPUT_KEYS = ("output", "outputs", "expected_output", "stdout", "expected")
_NAMES_OF_FUNCTION = ("fn_name", "func_name", "function_name", "entry_point")
_PYTESTS_OWN_FIXTURES = {"capsys", "capfd", "caplog", "monkeypatch", "mocker", "tmp_path", "tmpdir"}
_PYTHON_3 = 3  # among the languages of CodeContests
_SAYS_TEXT_KEYS = re.compile(
    r"\bkeys? (?:\w+ ){0,4}?(?:are|is) (?:\w+ ){0,2}(?:str|strings?|text)\b|\b(?:str|string|text)[ -]key|\bdict\[str\b",
    re.I,
)


class Unusable(Exception):
    """The message says why the row is dropped."""


class Task(NamedTuple):
    question: str
    tests: str
    solutions: list[str]
    columns_read: tuple[str, ...] = ()  # those of its solutions that would otherwise be taken for traces


def read_task(cells: Record) -> Task | None:
    """Returns the programming task in a row of a known layout, such as HumanEval's or APPS's, or None."""
    for columns, read in _LAYOUTS.items():
        if cells.keys() >= set(columns):
            with _dropping_unreadable():
                task = read(cells)
            return task._replace(solutions=[_code_block(each) for each in task.solutions[:_SOLUTIONS_TRIED] if each])
    return None


@contextmanager
def _dropping_unreadable() -> Iterator[None]:
    """Turns an error in parsing a row's tests or solutions into `Unusable`, which drops the row."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError, zlib.error) as error:
        raise Unusable("its tests or solutions cannot be read") from error


def _code_block(code: str) -> str:
    """Wraps code in a Markdown block of Python."""
    return "```python\n" + code.replace("\r\n", "\n").strip("\n").rstrip() + "\n```"


def _first_text(cells: Record, *names: str) -> str:
    """Returns the first of the named cells that is not blank as text, or an empty string."""
    return next((str(cells[name]) for name in names if not is_blank(cells.get(name))), "")


def _read_human_eval(cells: Record) -> Task:
    """Returns the task in a row of HumanEval's layout, which HumanEval-X and LeetCodeDataset share."""
    starter, test = cells["prompt"], cells["test"]
    # HumanEval-X names none. As in HumanEval, it is the prompt's last function.
    name = _first_text(cells, "entry_point") or ["", *re.findall(r"^def (\w+)", starter, re.M)][-1]
    if not (entry := re.fullmatch(r"(\w+)(\(\)\.\w+)?", name)):
        raise Unusable("its entry_point names neither a function nor a method such as Solution().twoSum")
    if re.search(r"^def check\(", test, re.M) and not re.search(r"^check\(", test, re.M):
        test += f"\ncheck({name})"
    if entry[2]:  # in LeetCodeDataset the prompt holds only imports and helpers, of which few need this package
        starter = re.sub(r"(?m)^from sortedcontainers import .*", r"try: \g<0>\nexcept ImportError: pass", starter)
        question = _first_text(cells, "query") or _with_interface(
            _first_text(cells, "problem_description"), cells, name
        )
        solution = _first_text(cells, "completion")
    else:
        question = f"Complete this Python function.\n\n{_code_block(starter)}"
        solution = (body := _first_text(cells, "canonical_solution")) and starter + body
    tests = json.dumps({"assertions": [test], "functions": [entry[1]], "starter": starter})
    return Task(question, tests, [solution], ("completion",) if entry[2] else ())


def _read_mbpp(cells: Record) -> Task:
    """Returns the task in a row of MBPP's layout, whose `test_list` holds the tests."""
    shown, solution = as_list(cells["test_list"]), _first_text(cells, "code")
    if shown and all(isinstance(test, dict) and test.keys() >= {"input", "output"} for test in shown):
        return _read_map_coder(cells, shown)
    if not shown or not all(isinstance(test, str) for test in shown):
        raise Unusable("its test_list must hold assertions, or objects with an input and an output")
    assertions = shown + _list_or_empty(cells.get("challenge_test_list"))
    setup = "\n".join([*_list_or_empty(cells.get("test_imports")), _first_text(cells, "test_setup_code")]).strip()
    tests = _gold_from_assertions(assertions, setup, solution)
    # The first test shows the function's name. With all of them, a table of three answers would pass.
    example = f"Your code must pass tests such as:\n\n{_code_block(shown[0])}"
    if len(assertions) == 1:  # its answer would then be all that it takes
        example = (
            f"Your code is called like this:\n\n{_code_block(_first_call(shown[0], json.loads(tests)['functions']))}"
        )
    question = f"{_first_text(cells, 'text', 'prompt')}\n\n{example}"
    return Task(question if _first_text(cells, "text", "prompt") else "", tests, [solution])


def _first_call(test: str, functions: list[str]) -> str:
    """Returns the source of a test's first call to one of the functions, or else `name(...)` for each of them."""
    calls = (ast.unparse(node) for node in ast.walk(parse_python(test)) if isinstance(node, ast.Call))
    named = [f"{name}(...)" for name in functions]
    return next((call for call in calls if call.partition("(")[0] in functions), "\n".join(named))


def parse_python(code: str) -> ast.Module:
    """Parses Python source, without warning of bad escapes in its strings."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(code)


def _gold_from_assertions(assertions: list[str], setup: str, solution: str, entry_point: str = "") -> str:
    """Returns the JSON gold for tests that are assertions, with the names of the functions that they call.

    Raises `Unusable` for tests that cannot run in the sandbox.
    """
    nodes, defined = list(ast.walk(parse_python("\n".join([setup, *assertions])))), parse_python(solution).body
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    if called & {node.name for node in defined if isinstance(node, ast.ClassDef)} - {"Solution"}:
        raise Unusable("its tests build objects of the program's own classes")
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    if fixtures := arguments & _PYTESTS_OWN_FIXTURES:
        raise Unusable(f"its tests need pytest's {min(fixtures)}, which cannot reach a program in the sandbox")
    provided = {node.name for node in defined if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    provided |= set(re.findall(r"(?m)^(\w+) *= *lambda", solution))
    bound = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    named = {node.id for node in nodes if isinstance(node, ast.Name)}  # as in map(twice, ...)
    undefined = called - bound - arguments - set(dir(builtins))
    functions = provided & (called | (named - bound)) if solution else undefined
    for node in nodes:
        match node:
            case ast.ImportFrom(module="solution"):
                functions |= {alias.name for alias in node.names} - {"*"}
            case ast.Attribute(value=ast.Name(id="solution")) if "import solution" in "".join(assertions):
                functions.add(node.attr)
    names = [entry_point] if entry_point and not functions else sorted(functions)
    return json.dumps({"assertions": assertions, "functions": names, "setup": f"import math, sys\n{setup}"})


def _read_map_coder(cells: Record, cases: list[Record]) -> Task:
    """Returns the task in MapCoder's form of APPS, in which a test's output is a list of the accepted ones."""
    question = _first_text(cells, "description", "question", "problem", "text", "prompt")
    return Task(_with_interface(question, cells, None), _gold_from_pairs(cells, cases, ""), [])


def _gold_from_pairs(cells: Record, cases: list[Record], function: str) -> str:
    """Returns the JSON gold for input and output pairs: calls of `function`, or without one, standard input."""
    inputs = [case["input"] for case in cases]
    if function:
        return json.dumps({"fn_name": function, "inputs": inputs, "outputs": [case["output"] for case in cases]})
    outputs = [case["output"] if isinstance(case["output"], list) else [case["output"]] for case in cases]
    if any(len(set(accepted)) != 1 for accepted in outputs):
        raise Unusable("a test in its test_list has several right outputs, or none")
    if re.search(r"^\s*(?:def|class) ", _first_text(cells, "starter_code"), re.M):
        raise Unusable("its tests do not name the method to call")
    return json.dumps({"inputs": inputs, "outputs": [accepted[0] for accepted in outputs]})


def _list_or_empty(cell: Any) -> list[str]:
    """Returns a cell as a list, which is empty for a blank cell or the text `[]`."""
    return [] if is_blank(cell) or cell == "[]" else as_list(cell)


def _read_apps(cells: Record) -> Task:
    """Returns the task in a row of APPS's layout, whose `input_output` holds the tests."""
    tests = cells["input_output"]
    if is_blank(tests):
        raise Unusable("it has no tests")
    tests = tests if isinstance(tests, str) else json.dumps(tests)
    name = json.loads(tests, parse_int=str).get("fn_name")
    if not name and "class Solution" in _first_text(cells, "starter_code"):
        raise Unusable("its tests do not name the method to call")
    solutions = _list_or_empty(parse_cell(cells.get("solutions")))
    question = _with_interface(_first_text(cells, "question", "problem", "prompt"), cells, name)
    if name and _SAYS_TEXT_KEYS.search(question):
        tests = tests.rstrip().removesuffix("}") + ', "text_keys": true}'
    return Task(question, tests, solutions)


def _read_live_code_bench(cells: Record) -> Task:
    """Returns the task in a row of LiveCodeBench's layout, with its public and private tests."""
    cases = _decode_test_cases(cells["public_test_cases"]) + _decode_test_cases(cells.get("private_test_cases"))
    metadata = parse_cell(cells.get("metadata") or {}, any_json=True)
    tests: Record = {"fn_name": name} if (name := metadata.get("func_name")) else {}
    tests |= {"inputs": [case["input"] for case in cases], "outputs": [case["output"] for case in cases]}
    return Task(_with_interface(_first_text(cells, "question_content"), cells, name), json.dumps(tests), [])


def _decode_test_cases(cell: Any) -> list[Record]:
    """Returns the test cases in a cell of LiveCodeBench: a list, JSON, or JSON that was pickled and compressed."""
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
    """Returns the question followed by how the program will be called. An empty question stays empty."""
    return f"{question.strip()}\n\n{_describe_interface(cells, function)}" if question else ""


def _describe_interface(cells: Record, function: str | None) -> str:
    """Returns the instruction that gives the starter code, names the function, or asks to read standard input."""
    if starter := _first_text(cells, "starter_code"):
        return f"Start from this code:\n\n{_code_block(starter)}" + ("" if function else f"\n\n{_STDIN}")
    return f"Write a function named `{function}`." if function else _STDIN


_LAYOUTS = {
    ("prompt", "entry_point", "test"): _read_human_eval,
    ("prompt", "canonical_solution", "test"): _read_human_eval,
    ("test_list",): _read_mbpp,
    ("input_output",): _read_apps,
    ("question_content", "public_test_cases"): _read_live_code_bench,
}


# Tests in any other layout are known by what their cells hold.


def may_be_tests(cells: list[Any]) -> bool:
    """Returns whether any cell has a word that tests would have. It is quick, since every row's gold passes here."""
    return any(re.search("input|stdin|assert|pytest", str(cell)) for cell in cells)


def gold_from_test_columns(cells: Record, names: list[str], solutions: list[str]) -> str | None:
    """Returns the JSON gold that the tests in the named columns make, or None if those hold no tests."""
    items = [item for name in names for item in _test_items(cells[name])]
    are_code = all(isinstance(item, str) for item in items) and any(map(_ASSERTS.search, items))
    if not (are_code or (items and all(isinstance(item, dict) for item in items))):
        return None
    with _dropping_unreadable():
        if are_code:
            source = solutions[0] if solutions and "```" not in solutions[0] else ""
            return _gold_from_assertions(
                [textwrap.dedent(item.replace("\r\n", "\n")) for item in items],
                "",
                source,
                _first_text(cells, *_NAMES_OF_FUNCTION),
            )
        function = _first_text(items[0], *_NAMES_OF_FUNCTION) or _first_text(cells, *_NAMES_OF_FUNCTION)
        given = (each for item in items if isinstance(item["input"], list) for each in item["input"])
        if not function and (
            items[0].get("testtype") == "functional" or not all(isinstance(each, str) for each in given)
        ):
            raise Unusable("its tests do not name the method to call")
        return _gold_from_pairs(cells, items, function)


def _test_items(cell: Any) -> list[Any]:
    """Returns a cell's tests as a list: pieces of code, or objects with an `input` and an `output`."""
    # `decoded` keeps 0.5 as text, which would change a call's arguments.
    cell = parse_cell(json_or_text(cell) if isinstance(cell, str) else cell, any_json=True, refuse=False)
    if (
        isinstance(cell, dict)
        and (pair := _normalize_test_case(cell))
        and all(isinstance(pair[key], list) for key in _PAIR)
    ):
        if len(pair["input"]) != len(pair["output"]):
            raise Unusable("it has a list of inputs with another number of outputs")
        return [pair | dict(zip(_PAIR, each, strict=True)) for each in zip(pair["input"], pair["output"], strict=True)]
    items = cell if isinstance(cell, list) else [] if is_blank(cell) else [cell]
    return [_normalize_test_case(item) if isinstance(item, dict) else item for item in items]


def _normalize_test_case(case: Record) -> Record | None:
    """Returns a test case with the keys `input` and `output`, whatever it called them, or None if it lacks one."""
    given, wanted = (next((key for key in keys if key in case), None) for keys in (_INPUT_KEYS, _OUTPUT_KEYS))
    return case | {"input": case[given], "output": case[wanted]} if given and wanted else None


def read_programs(cell: Any) -> list[str] | None:
    """Returns a cell of solutions as texts, or None if it holds something else, such as messages."""
    if isinstance(cell, dict) and cell.keys() >= {"language", "solution"}:
        pairs = zip(cell["language"], cell["solution"], strict=False)
        return [code for kind, code in pairs if kind == _PYTHON_3][:_SOLUTIONS_TRIED]
    texts = [each for each in as_list(cell) if not is_blank(each)]
    return texts if all(isinstance(each, str) for each in texts) else None


def as_traces(programs: list[str]) -> list[str]:
    """Returns the programs as responses, wrapping each in a code block unless it has one."""
    return [each if "```" in each else _code_block(each) for each in programs]


def missing_interface(tests: str, question: str, cells: Record) -> str:
    """Returns what the question must still say so that the tests can call a program, such as the function's name."""
    if not (functions := read_tests(tests).functions):
        return _describe_interface(cells, None)
    unnamed = [name for name in functions if not re.search(rf"\b{re.escape(name)}(?:\(|`)", question)]
    return "\n".join(dict.fromkeys(_describe_interface(cells, name) for name in unnamed))
