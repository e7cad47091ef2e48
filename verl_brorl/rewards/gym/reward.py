"""A puzzle's answer gets the score of the library's own scorer, as we correct it. It is right only at full marks.

The gold is JSON: the `gym_task`, its `config`, and the library's `entry` without the question.
"""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from verl_brorl.rewards.gym.tasks import (
    ALSO_REQUIRED,
    ARITHMETIC,
    EVALUATED,
    SANDBOXED,
    follows,
    is_conclusion,
    library,
    premises_problem,
    scorer_of,
)
from verl_brorl.rewards.sandbox.inside.link import pack, unpack
from verl_brorl.rewards.sandbox.jobs import require_sandbox, run_job
from verl_brorl.rewards.sandbox.script import Toolkit
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, only_gold, result
from verl_brorl.rewards.thinking import after_thinking

ASK_FOR_TAGS = "Please reason step by step, and put only your final answer between <answer> and </answer>."
MAX_ANSWER_CHARS = 50_000
_START = '{"gym_task": '
_FUNCTIONS = "a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs|Rational"
_FORMULA = re.compile(rf"(?:[\d\s+\-*/^(),]|\.(?![A-Za-z\s])|(?:{_FUNCTIONS}|[a-zCEX])\b)*+")
_NUMBER = re.compile(r"([+-]?(?:(?:[1-9]\d{0,2}(?:,\d{3})++|\d++)(?:\.\d++)?|\.\d++))\s*+(.*)", re.ASCII)
_MARKUP = re.compile(r"\$(.+)\$|\\\((.+)\\\)|\\boxed\{(.+)\}|\*\*(.+)\*\*")
_DEGREES = ("°", "degrees", r"^\circ", r"^{\circ}")
# The library imports every task's packages. The sandboxed scorers need none of those that draw or solve.
_TOOLKIT = Toolkit(
    ("reasoning_gym", "numpy", "sympy", "mpmath", "yaml", "pytz", "dateutil", "six", "tabulate", "zss"),
    "import sys, unittest.mock\n"
    "for name in 'arckit bfi cellpylib magiccube magiccube.cube magiccube.solver.basic.basic_solver pycosat "
    "pyfiglet'.split(): sys.modules[name] = unittest.mock.MagicMock()\n"
    "import reasoning_gym, sympy\n"
    "sympy.simplify(sympy.parse_expr('sin(x)**2 / 3 + exp(x)').diff())",
)
_SCORE_IN_SANDBOX = """
def score(task, config, entry, answer):
    import reasoning_gym
    from verl_brorl.rewards.sandbox.inside.link import unpack
    return reasoning_gym.create_dataset(task, size=1, seed=0, **config).score_answer(answer, unpack(entry))
"""


def gold_of(task: str, config: dict[str, Any], entry: dict[str, Any]) -> str:
    kept = {
        "answer": _right_answer(task, entry),
        "metadata": {name: _packable(value) for name, value in entry["metadata"].items()},
    }
    return json.dumps({"gym_task": task, "config": config, "entry": pack(kept)})


def _right_answer(task: str, entry: dict[str, Any]) -> str | None:
    if task == "syllogism":
        return "Yes" if follows(entry["metadata"]) else "No"
    if task == "base_conversion":
        return entry["answer"] or "0"  # the library writes it with no digits
    return entry["answer"]


def _packable(value: Any) -> Any:
    try:
        pack(value)
    except TypeError:  # such as a date, which no scorer reads
        return str(value)
    return value


def _score(response: str, ground_truth: Any, extra_info: Any, options: RewardOptions) -> dict[str, float]:
    gold = json.loads(only_gold(ground_truth))
    task, entry = gold["gym_task"], unpack(gold["entry"])
    _, opened, rest = after_thinking(response).rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    if not (opened and closed) or len(answer := answer.strip()) > MAX_ANSWER_CHARS:
        return result(0.0, 0.0, timed_out=bool(opened and closed))
    entry["answer"] = _right_answer(task, entry)  # older golds hold the library's
    if entry["answer"] == "":  # as when a program of `ab` leaves nothing
        return _marks(answer in ("", '""'))
    if not (answer := _tidied(task, answer, entry["answer"] or "")):
        return result(0.0, 0.0)
    if task == "propositional_logic":
        return _marks(is_conclusion(answer, entry["metadata"]))
    marks = _library_marks(gold, entry, answer, options)
    if marks["acc"] and task in ALSO_REQUIRED and not ALSO_REQUIRED[task](answer, entry):
        return result(0.0, 0.0)
    return marks


def _tidied(task: str, answer: str, right: str) -> str:
    """The right answer as the library writes it, if this is a harmless rewriting of it. Most scorers compare text."""
    if answer == right:
        return answer
    answer = answer.replace("\N{MINUS SIGN}", "-")
    if not right.endswith("."):
        answer = answer.removesuffix(".").rstrip()
    if wanted := _NUMBER.fullmatch(right):
        bare = answer
        for _ in range(2):  # as in $\boxed{48}$
            bare = markup[markup.lastindex or 0].strip() if (markup := _MARKUP.fullmatch(bare)) else bare
        is_angle = task == "simple_geometry" or wanted[2] == "°"
        units = ("", *_DEGREES) if is_angle else ("", "days") if wanted[2] == "days" else ("",)
        if (given := _NUMBER.fullmatch(bare)) and given[2] in units and wanted[2] in units:
            same = Decimal(given[1].replace(",", "")) == Decimal(wanted[1].replace(",", ""))
            return right if same else answer
    if right.lower() in ("yes", "no", "true", "false") and answer.lower() == right.lower():
        return right
    return right if _content(task, answer) == _content(task, right) else answer


def _content(task: str, text: str) -> Any:
    """The text without its spacing. Numbers in JSON are tuples, as True would equal 1."""
    if text.startswith(("[", "{")):
        plain = re.sub("['\"]", "", text) if task == "number_filtering" else text
        with suppress(ValueError, ArithmeticError, RecursionError):
            return json.loads(plain, parse_int=lambda n: (Decimal(n),), parse_float=lambda n: (Decimal(n),))
    if task == "codeio":  # spaces within its strings count
        return text
    return tuple(words for line in text.splitlines() if (words := re.findall(r"[^\s,]+|,", line)))


def _library_marks(
    gold: dict[str, Any], entry: dict[str, Any], answer: str, options: RewardOptions
) -> dict[str, float]:
    task = gold["gym_task"]
    if task not in SANDBOXED:
        scorer = scorer_of(task, gold["config"])
        try:
            return _marks(scorer(answer, entry))
        except Exception:  # several scorers raise on an answer of the wrong form
            return result(0.0, 0.0)
    if answer != entry["answer"] and _is_code(task, answer):
        return result(0.0, 0.0)
    call = ["score", task, gold["config"], gold["entry"], answer]
    report = run_job(_TOOLKIT, {"sources": [_SCORE_IN_SANDBOX], "call": call}, options)
    return _marks(report["value"] or 0.0, report["timed_out"])


def _marks(score: float, timed_out: bool = False) -> dict[str, float]:
    score = min(float(score), 1.0) if score > 0 else 0.0  # some give NaN for the answer "nan"
    return result(score, float(score == 1), timed_out)


def _is_code(task: str, answer: str) -> bool:
    """Code would run beside the scorer, and could read the expected answer or forge the score."""
    if task not in EVALUATED:
        return not _FORMULA.fullmatch(answer) or (task in ARITHMETIC and bool(re.search("[A-Za-z]", answer)))
    try:
        ast.literal_eval(answer)
    except SyntaxError:  # `eval` fails on it too
        return False
    except (ValueError, TypeError, RecursionError, MemoryError):
        return True
    return False


def _task_of(ground_truth: Any) -> str:
    return only_gold(ground_truth)[len(_START) + 1 :].partition('"')[0]


def _gold_problem(ground_truth: Any, thorough: bool) -> str | None:
    if _task_of(ground_truth) != "propositional_logic":
        return None
    return premises_problem(unpack(json.loads(only_gold(ground_truth))["entry"])["metadata"])


def _require_tools(ground_truth: Any, options: RewardOptions) -> None:
    library()
    if _task_of(ground_truth) in SANDBOXED:
        require_sandbox(_TOOLKIT, options)


GYM = RewardSpec(
    "reasoning_gym",
    (),
    _score,
    gold_problem=_gold_problem,
    instruction=lambda prompt, _: "" if ASK_FOR_TAGS in prompt else ASK_FOR_TAGS,
    claims=lambda gold: isinstance(text := only_gold(gold), str) and text.startswith(_START),
    require_tools=_require_tools,
    tools=lambda gold: "a sandbox for puzzles" if _task_of(gold) in SANDBOXED else "Reasoning Gym",
)
