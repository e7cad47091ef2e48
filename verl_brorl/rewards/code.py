"""The code reward. A response earns 1 if its program passes every test of the gold."""

import builtins
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from verl_brorl.rewards.sandbox.jobs import require_sandbox, run_job
from verl_brorl.rewards.sandbox.script import Toolkit
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, result, unwrap_gold
from verl_brorl.rewards.thinking import after_thinking

# A program may use these names without importing them, since the public sets' own testers import them for it.
# Where two have a name, the later one's counts, as in LiveCodeBench. But typing's Counter is only an alias.
_OPENED = """
    typing string re datetime collections heapq bisect copy math random statistics
    itertools functools operator io sys json
""".split()  # noqa: SIM905
_IMPORTED = (*_OPENED, "time", "fractions", "threading", "os")
_OTHERS = {"np": "import numpy as np", "numpy": "import numpy"}
_OTHERS |= {name: f"from sortedcontainers import {name}" for name in ("SortedList", "SortedDict", "SortedSet")}

_KEY = re.compile(r'\s*\{.{0,200}?"(?:inputs|outputs|fn_name|assertions)"\s*:', re.S)
# Tests in forms that this reward does not read: assertions as text, or JSON with other keys.
_FOREIGN_TESTS = re.compile(
    r"\s*(?:[\[{]\s*){1,2}.\w*(?:input|output|test|assert|functional)\w*.\s*:"
    r"|(?:.*?(?:\n|\\n))?(?:\s|\\[nrt]|[\[\"'])*+(?:assert[ (]|self\.assert)|.*def (?:check|test\w*)\(",
    re.S,
)

_MOST_BLOCKS = 64  # the last ones
_FENCE = re.compile(r"`{3,}|~{3,}")
_BACKTICKS = re.compile(r"`{3,}")
_LONGEST_PROSE = 2000  # after a closing fence, which keeps the time linear
_MARGIN = re.compile(r"[ \t>]*+")
_PYTHON = re.compile(r"[ \t{.]*+py(?:thon|py)?[\d.]*+(?![\w-])", re.I)
_LANGUAGE = re.compile(r"[ \t]*+[\w+#.:-]*+(?: \w+=\S+)*+\s*+")  # anything else after a fence in mid-line is prose
_INLINE_CODE = re.compile(r"[ \t]++((?:def|class|import|from|for) .*|[^=]*\(.*|\w+(?:, ?\w+)* = .*)")
_AFTER_CLOSING = re.compile(r"(?:\s|[.*]|</\w+>|<\|\w+\|>)*+")

_STRING_OR_COMMENT = re.compile(
    r'''"""(?:.*?"""|.*)|\'\'\'(?:.*?\'\'\'|.*)|"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?|(#[^\n]*)''', re.S
)
_STUB_LINE = re.compile(r'(?:(?:async )?def .*|class .*):\s*(?:pass|\.\.\.)?|pass|\.\.\.|""|(?:import |from |@).*|')
_READS = re.compile(r"\b(?:input\b(?! *[=.])|stdin\b|fileinput\b|(?:open|read|FileIO)\(\s*0)")
_WRITES = re.compile(r"\b(?:p?print|write|writelines|stdout)\b")
_FAKES_INPUT = re.compile(r'\b(?:stdin *= *(?:io\.)?StringIO|input *= *lambda[^:\n]{0,40}: *""|patch\(|subprocess\.)')
_PRINTS_CONSTANT = re.compile(r'\s*print\((?:-?[\d.]+|"")\)\s*')
# A definition, an import or a constant at the top level, with the lines that continue it.
_DEFINITION = re.compile(
    r"^(?:@.*\n){0,9}(?:(?:async def|def|class) (\w+)|([A-Z][A-Z_\d]*) *=|import |from ).*(?:\n(?:[ \t#)\]}].*)?$)*",
    re.M,
)

ASK_FOR_CODE = "Give your final program in one ```python code block at the end."
_TOOLKIT = Toolkit(("numpy", "sortedcontainers"), "import bisect, copy, datetime, fractions, heapq, statistics, string")


def customary_imports(source: str, asked_for: tuple[str, ...] = ()) -> str:
    """Returns import statements for the customary names, such as `deque`, that the source may use.

    Others are left out, since importing takes longer than most tests. So are the functions in `asked_for`, which the
    program must write itself.
    """
    lines = _import_statements_by_name()
    words = sorted(set(re.findall(r"(?<![\w.])[A-Za-z]\w*", source)) & lines.keys() - set(asked_for))
    return "\n".join(f"try: {lines[word]}\nexcept ImportError: pass" for word in words)  # its Python may be older


@cache
def _import_statements_by_name() -> dict[str, str]:
    lines: dict[str, str] = {}
    for module in map(import_module, _OPENED):
        names = set(getattr(module, "__all__", dir(module))) - set(dir(builtins))
        lines |= {name: f"from {module.__name__} import {name}" for name in names}
    return lines | {name: f"import {name}" for name in _IMPORTED} | _OTHERS


# The gold of a code row: its tests, as JSON. They are `inputs` and `outputs`, with `fn_name` for calls, as in APPS. Or
# they are `assertions` that call the `functions` of the program, perhaps with `starter` code for both sides and `setup`
# code for the tests. `text_keys` says that the keys of dicts were text before they became JSON.


class Tests(NamedTuple):
    text: str
    size: int
    starter: str
    functions: tuple[str, ...]  # what the program must define, or none for a script
    code: str  # the assertions and their setup


class BadTests(Exception):
    """The message is a short reason."""


def are_tests(gold: Any) -> bool:
    """Returns whether the gold has the form of a program's tests."""
    gold = unwrap_gold(gold)
    if isinstance(gold, dict):
        return "inputs" in gold or "assertions" in gold
    return isinstance(gold, str) and bool(_KEY.match(gold))


def read_tests(gold: Any) -> Tests:
    """Parses a code row's gold, as JSON or a dict, into `Tests`. Raises `BadTests` if it is malformed."""
    gold = unwrap_gold(gold)
    return _parse_tests(gold if isinstance(gold, str) else json.dumps(gold, default=lambda array: array.tolist()))


@lru_cache(maxsize=8)  # a prompt's rollouts come together, and its tests may be megabytes
def _parse_tests(text: str) -> Tests:
    """Parses and validates the JSON of a gold's tests."""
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


# From a response to the program that runs. The text alone decides, or a model would learn to offer several. It is read
# with patterns, because a final program that does not parse is still the final program.


def extract_program(response: str, functions: Sequence[str], starter: str) -> list[str]:
    """Returns the response's final program as sources to run in turn, or [] if it has none.

    `functions` are those that the tests call. A script has none.
    """
    fenced = list(_fenced_blocks(after_thinking(response)))[-_MOST_BLOCKS:]
    labelled = [code for language, code in fenced if _PYTHON.match(language)]
    bare = [code for language, code in fenced if not language.strip()]
    candidates = labelled or bare
    if not candidates or candidates[-1] is None:  # a last block that is left open is no program
        return []
    choices = [[code for code in each if code] for each in (labelled, bare)]
    for blocks in choices:
        for place in reversed(range(len(blocks))):
            sources = _with_dependencies(blocks, place, functions)
            if _is_solution(sources, functions) and not _is_excerpt(blocks[place], blocks[:place], not functions):
                return [starter, *map(_ignoring_errors, sources[:-1]), sources[-1]]
    blocks = choices[0] or choices[1]
    bodies = [code for code in blocks if re.search(r"\b(?:return|yield)\b", _strip_comments_and_strings(code))]
    if bodies and _defines_any(starter, functions):  # it goes on where the starter code ends
        body = bodies[-1] if re.match(r"(?:#.*\n|\n)*+[ \t]", bodies[-1]) else textwrap.indent(bodies[-1], "    ")
        return [f"{starter.rstrip()}\n{body}"]
    return [starter, textwrap.dedent(blocks[-1])] if blocks else []


def _fenced_blocks(text: str) -> Iterator[tuple[str, str | None]]:
    """Yields the language and the code of each fenced block that is not empty. The code is None if it is left open."""
    fence = language = margin = ""
    lines: list[str] = []
    quotes = 0
    unread = text.replace("\r\n", "\n").split("\n")[::-1]
    while unread:
        mark = _FENCE.search(line := unread.pop())
        is_in_code = mark and fence.startswith("`") and (_PYTHON.match(language) or not language.strip())
        end_of_code = _fence_after_code(line, quotes, unread) if is_in_code else None
        mark = end_of_code or mark
        before, after = (line[: mark.start()], line[mark.end() :]) if mark else (line, "")
        starts_line = bool(_MARGIN.fullmatch(before))
        if fence:
            # A docstring may show a block of its own.
            is_fence = mark and mark[0].startswith(fence) and not (quotes % 2 and len(before) > len(margin))
            closes = is_fence and (starts_line or (fence[0] == "`" and _AFTER_CLOSING.fullmatch(after)))
            closes = closes or (end_of_code and end_of_code[0].startswith(fence))
            if not (closes and starts_line):
                lines.append((before if closes else line).removeprefix(margin if line.strip("> ") else line))
                quotes += line.count('"""') + line.count("'''")
            if not closes:
                continue
            if code := "\n".join(lines).strip("\n").rstrip():
                yield language, code
            fence = ""
            if not ((starts_line or end_of_code) and _PYTHON.match(after)):  # or else the next block has begun
                if len(after) < _LONGEST_PROSE and "```" in after:  # it may open one
                    unread.append(after)
                continue
        if not mark or (mark[0][0] == "~" and not (starts_line and _PYTHON.match(after))):
            continue
        name = _PYTHON.match(after)
        inline = _INLINE_CODE.fullmatch(after, name.end()) if name else None
        if mark[0] in after:
            if inline:
                yield after, inline[1].partition(mark[0])[0]
        elif inline or starts_line or _LANGUAGE.fullmatch(after):
            fence, language, margin = mark[0], after, before if starts_line else ""
            lines, quotes = [inline[1]] if inline else [], 0
            fence = fence[:3] if language.strip() in ("markdown", "md") else fence  # it holds blocks
    if fence and ("".join(lines).strip() or language.strip()):
        yield language, None


def _fence_after_code(line: str, quotes: int, unread: list[str]) -> re.Match[str] | None:
    """Returns the line's first fence outside a Python string, where code can have no backtick, or None.

    `quotes` counts the block's triple quotes so far.
    """
    start = 0
    if quotes % 2:
        if not (closing := re.search("\"\"\"|'''", line)):
            return None
        start = closing.end()
    for found in _STRING_OR_COMMENT.finditer(line, start):
        if mark := _BACKTICKS.search(line, start, found.start()):
            return mark
        if found[1] and (mark := _BACKTICKS.search(line, found.start())):
            # A comment may speak of fences, so its own counts only if no later one closes the block.
            later = next(filter(None, map(_BACKTICKS.search, reversed(unread))), None)
            return None if later and not _PYTHON.match(later.string, later.end()) else mark
        start = found.end()
    return _BACKTICKS.search(line, start)


def _strip_comments_and_strings(source: str) -> str:
    """Returns the source without comments and with its strings emptied, except those that may read the input."""

    def shortened(found: re.Match[str]) -> str:
        if found[1]:  # a comment
            return ""
        return found[0] if re.search(r"^./dev/stdin.$|\{[^{}]*input\(", found[0]) else '""'

    return _STRING_OR_COMMENT.sub(shortened, source)


def _defines_any(source: str, functions: Sequence[str]) -> bool:
    """Returns whether the source defines one of the functions. `top = Solution().top(...)` only uses one."""
    patterns = (
        rf"^[ \t]*+(?:async def|def|class) +{name}\b|^ *+{name} *=(?!=|.*\b{name}\()|^from .* as {name}\b"
        for name in map(re.escape, functions)
    )
    return any(re.search(pattern, source, re.M) for pattern in patterns)


def _is_solution(sources: list[str], functions: Sequence[str]) -> bool:
    """Returns whether the last source is a solution, and not an example, a test, an output or a signature."""
    block = _strip_comments_and_strings(sources[-1])
    if functions:
        return _defines_any(block, functions) and not all(
            _STUB_LINE.fullmatch(line.strip()) for line in block.split("\n")
        )
    whole = _strip_comments_and_strings("\n".join(sources))
    # A block such as `main()` may start what another one defines.
    reads = _READS.search(block) or (_READS.search(whole) and _DEFINITION.sub("", block).strip())
    is_script = reads and _WRITES.search(whole) and not _FAKES_INPUT.search(block)
    return bool((is_script and not block.startswith((">>>", "$"))) or _PRINTS_CONSTANT.fullmatch(block))


def _is_excerpt(block: str, earlier: list[str], is_script: bool) -> bool:
    """Returns whether the block only repeats part of an earlier one, as an explanation does.

    A script without its last lines is a correction, and no excerpt.
    """
    part, *wholes = ("\n".join(filter(None, map(str.strip, each.split("\n")))) for each in (block, *earlier))
    return any(part != whole and f"\n{part}\n" in ("" if is_script else "\n") + f"{whole}\n" for whole in wholes)


def _with_dependencies(blocks: list[str], place: int, functions: Sequence[str]) -> list[str]:
    """Returns the imports and definitions that `blocks[place]` needs from other blocks, and then the block itself.

    Of several definitions of a name, it gets the last before it.
    """
    block = textwrap.dedent(blocks[place])
    elsewhere = [each for other in blocks[place + 1 :] + blocks[:place] for each in _DEFINITION.finditer(other)]
    defined = {each[1] or each[2] for each in _DEFINITION.finditer(block)}
    offers = {name: each[0] for each in elsewhere if (name := each[1] or each[2]) and name not in defined}
    needed, new = set(), {*functions, *_identifiers(block)}
    while new:
        needed |= new
        new = {word for name in new & offers.keys() for word in _identifiers(offers[name])} - needed
    imports = [each[0] for each in elsewhere if not (each[1] or each[2]) and needed & _identifiers(each[0])]
    return [*imports, *(code for name, code in offers.items() if name in needed), block]


def _identifiers(source: str) -> set[str]:
    """Returns the words in the source's code, outside its strings and comments."""
    return set(re.findall(r"\w+", _strip_comments_and_strings(source))) - {"import", "from", "as"}


def _ignoring_errors(source: str) -> str:
    """Returns code that executes the source and ignores any exception."""
    return f"try: exec({source!r})\nexcept Exception: pass"


def _score(response: str, ground_truth: Any, extra_info: Any, options: RewardOptions) -> dict[str, float]:
    """Runs the response's program against the gold's tests in a sandbox, and returns the reward's result."""
    try:
        tests = read_tests(ground_truth)
    except BadTests:
        return result(0.0, 0.0, failed=True)
    if not (sources := extract_program(response, tests.functions, tests.starter)):
        return result(0.0, 0.0)
    program = "\n".join(sources)
    job: dict[str, Any] = {"sources": [customary_imports(program, tests.functions), *sources], "tests": tests.text}
    job |= {"tests_imports": customary_imports(f"{tests.starter}\n{tests.code}"), "all_tests": options.partial_credit}
    job["preload"] = ["numpy"] if re.search(r"\b(?:numpy|np)\b", program) else []
    report = run_job(_TOOLKIT, job, options, tests.size)
    if report["idle"] == tests.size:  # they would pass any program
        return result(0.0, 0.0, failed=True)
    right = float(report["passed"] == tests.size)
    share = (report["passed"] - report["idle"]) / (tests.size - report["idle"])
    return result(share if options.partial_credit else right, right, report["timed_out"])


def _gold_problem(ground_truth: Any, thorough: bool) -> str | None:
    """Returns why the gold's tests cannot be read, or None if they can."""
    try:
        read_tests(ground_truth)
    except BadTests as error:
        return str(error)
    return None


CODE = RewardSpec(
    "code",
    (),
    _score,
    _gold_problem,
    instruction=lambda prompt, _: "" if "```python\nYour code" in prompt else ASK_FOR_CODE,
    instructions=(ASK_FOR_CODE,),
    claims=are_tests,
    resembles=lambda gold: bool(_FOREIGN_TESTS.match(str(gold)[:2000])),
    conversion_hint="`prepare` reads assertions from a column named test_list",
    has_answer=lambda response: after_thinking(response).count("```") > 1,  # a whole block of code
    gold_answers=lambda gold: [],
    gold_is_tests=True,
    require_tools=lambda gold, options: require_sandbox(_TOOLKIT, options),
    tools=lambda gold: "a sandbox for programs",
)
