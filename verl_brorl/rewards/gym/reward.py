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
    is_conclusion,
    is_valid_syllogism,
    library,
    load_task_scorer,
    premises_problem,
)
from verl_brorl.rewards.sandbox.inside.link import pack, unpack
from verl_brorl.rewards.sandbox.jobs import require_sandbox, run_job
from verl_brorl.rewards.sandbox.script import Toolkit
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, read_golds, result, unwrap_gold
from verl_brorl.rewards.thinking import after_thinking

ASK_FOR_TAGS = "Please reason step by step, and put only your final answer between <answer> and </answer>."
MAX_ANSWER_CHARS = 50_000
_START = '{"gym_task": '
_ANSWER_IN_GOLD = re.compile(r'\{"gym_task": .*?\["answer", (.*?)\], \["metadata", ')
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


def puzzle_gold(task: str, config: dict[str, Any], entry: dict[str, Any]) -> str:
    """Returns the gold of a generated puzzle: its task, config, answer and metadata as JSON."""
    kept = {
        "answer": _right_answer(task, entry),
        "metadata": {name: _packable(value) for name, value in entry["metadata"].items()},
    }
    return json.dumps({"gym_task": task, "config": config, "entry": pack(kept)})


def _right_answer(task: str, entry: dict[str, Any]) -> str | None:
    """Returns the puzzle's answer, corrected for the tasks in which the library's is wrong."""
    if task == "syllogism":
        return "Yes" if is_valid_syllogism(entry["metadata"]) else "No"
    if task == "base_conversion":
        return entry["answer"] or "0"  # the library writes it with no digits
    return entry["answer"]


def _packable(value: Any) -> Any:
    """Returns the value if `pack` can serialise it, and otherwise its text."""
    try:
        pack(value)
    except TypeError:  # such as a date, which no scorer reads
        return str(value)
    return value


def _score(response: str, ground_truth: Any, extra_info: Any, options: RewardOptions) -> dict[str, float]:
    """Scores the text in the response's last <answer> tags against the puzzle, and returns the reward's result."""
    gold = json.loads(unwrap_gold(ground_truth))
    task, entry = gold["gym_task"], unpack(gold["entry"])
    _, opened, rest = after_thinking(response).rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    if not (opened and closed) or len(answer := answer.strip()) > MAX_ANSWER_CHARS:
        return result(0.0, 0.0, timed_out=bool(opened and closed))
    entry["answer"] = _right_answer(task, entry)  # older golds hold the library's
    if entry["answer"] == "":  # as when a program of `ab` leaves nothing
        return _clipped_result(answer in ("", '""'))
    if not (answer := _normalise_answer(task, answer, entry["answer"] or "")):
        return result(0.0, 0.0)
    if task == "propositional_logic":
        return _clipped_result(is_conclusion(answer, entry["metadata"]))
    marks = _score_with_library(gold, entry, answer, options)
    if marks["acc"] and task in ALSO_REQUIRED and not ALSO_REQUIRED[task](answer, entry):
        return result(0.0, 0.0)
    return marks


def _normalise_answer(task: str, answer: str, right: str) -> str:
    """Returns `right` if the answer differs from it only in formatting, and otherwise the answer.

    Most of the library's scorers compare text.
    """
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
        units = ["", *_DEGREES] if is_angle else [""]
        if wanted[2] == "days" and not is_angle:
            units.append("days")
        if (given := _NUMBER.fullmatch(bare)) and given[2] in units and wanted[2] in units:
            same = Decimal(given[1].replace(",", "")) == Decimal(wanted[1].replace(",", ""))
            return right if same else answer
    if right.lower() in ("yes", "no", "true", "false") and answer.lower() == right.lower():
        return right
    return right if _comparable_form(task, answer) == _comparable_form(task, right) else answer


def _comparable_form(task: str, text: str) -> Any:
    """Returns the text in a form that ignores spacing: parsed JSON, or the words of each line.

    Numbers in JSON become tuples, since True would equal 1.
    """
    if text.startswith(("[", "{")):
        plain = re.sub("['\"]", "", text) if task == "number_filtering" else text
        with suppress(ValueError, ArithmeticError, RecursionError):
            return json.loads(plain, parse_int=lambda n: (Decimal(n),), parse_float=lambda n: (Decimal(n),))
    if task == "codeio":  # spaces within its strings count
        return text
    return tuple(words for line in text.splitlines() if (words := re.findall(r"[^\s,]+|,", line)))


def _score_with_library(
    gold: dict[str, Any], entry: dict[str, Any], answer: str, options: RewardOptions
) -> dict[str, float]:
    """Scores the answer with Reasoning Gym's own scorer, in a sandbox if that scorer evaluates the answer."""
    task = gold["gym_task"]
    if task not in SANDBOXED:
        scorer = load_task_scorer(task, gold["config"])
        try:
            return _clipped_result(scorer(answer, entry))
        except Exception:  # several scorers raise on an answer of the wrong form
            return result(0.0, 0.0)
    if answer != entry["answer"] and _is_code(task, answer):
        return result(0.0, 0.0)
    call = ["score", task, gold["config"], gold["entry"], answer]
    report = run_job(_TOOLKIT, {"sources": [_SCORE_IN_SANDBOX], "call": call}, options)
    return _clipped_result(report["value"] or 0.0, report["timed_out"])


def _clipped_result(score: float, timed_out: bool = False) -> dict[str, float]:
    """Returns the reward's result for a score, clipped to [0, 1]. Only 1 counts as correct."""
    score = min(float(score), 1.0) if score > 0 else 0.0  # some give NaN for the answer "nan"
    return result(score, float(score == 1), timed_out)


def _is_code(task: str, answer: str) -> bool:
    """Returns whether the answer is code, and not a plain literal or formula.

    Code would run beside the scorer, and could read the expected answer or forge the score.
    """
    if task not in EVALUATED:
        return not _FORMULA.fullmatch(answer) or (task in ARITHMETIC and bool(re.search("[A-Za-z]", answer)))
    try:
        ast.literal_eval(answer)
    except SyntaxError:  # `eval` fails on it too
        return False
    except (ValueError, TypeError, RecursionError, MemoryError):
        return True
    return False


def _task_name(ground_truth: Any) -> str:
    return unwrap_gold(ground_truth)[len(_START) + 1 :].partition('"')[0]


def _gold_entry(ground_truth: Any) -> dict[str, Any]:
    """Returns the puzzle's answer and metadata, as the library gave them."""
    return unpack(json.loads(unwrap_gold(ground_truth))["entry"])


def _identifying_part(gold: str) -> str | None:
    """Returns the answer in a puzzle's gold, or None for another gold. The rest differs between equal puzzles."""
    return match[1] if (match := _ANSWER_IN_GOLD.match(gold)) else None


def _gold_problem(ground_truth: Any, thorough: bool) -> str | None:
    """Returns why no answer can solve this puzzle, or None. Only `propositional_logic` has such puzzles."""
    if _task_name(ground_truth) != "propositional_logic":
        return None
    return premises_problem(_gold_entry(ground_truth)["metadata"])


def _require_tools(ground_truth: Any, options: RewardOptions) -> None:
    """Raises `UsageError` if Reasoning Gym is not installed, or if the task needs a sandbox and none works."""
    library()
    if _task_name(ground_truth) in SANDBOXED:
        require_sandbox(_TOOLKIT, options)


GYM = RewardSpec(
    "reasoning_gym",
    (),
    _score,
    gold_problem=_gold_problem,
    instruction=lambda prompt, _: "" if ASK_FOR_TAGS in prompt else ASK_FOR_TAGS,
    instructions=(ASK_FOR_TAGS,),
    identifying_part=_identifying_part,
    gold_answers=lambda gold: read_golds(_gold_entry(gold)["answer"]),
    claims=lambda gold: isinstance(text := unwrap_gold(gold), str) and text.startswith(_START),
    require_tools=_require_tools,
    tools=lambda gold: "a sandbox for puzzles" if _task_name(gold) in SANDBOXED else "Reasoning Gym",
)
