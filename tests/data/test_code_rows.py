"""Programming tasks in the layouts of the public sets. But for HumanEval's file, the rows are made up."""

import base64
import gzip
import json
import pickle
import zlib
from pathlib import Path

import pytest

from verl_brorl.cli import main
from verl_brorl.rewards import compute_score
from verl_brorl.rewards.code import ASK_FOR_CODE

pytestmark = pytest.mark.costly

CASES = Path(__file__).parents[1] / "cases"
HUMAN_EVAL = Path(__file__).parents[3] / "shared" / "data" / "HumanEval.jsonl.gz"
ADD, SCRIPT = "def add(a, b):\n    return a + b", "print(sum(map(int, input().split())))"
METHOD = "class Solution:\n    def add(self, a, b):\n        return a + b"


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def apps(solution, starter="", **tests):
    return {
        "question": "Add.",
        "solutions": json.dumps([solution]),
        "starter_code": starter,
        "input_output": json.dumps(tests),
    }


def live(public, private, starter="", **metadata):
    public, private = (json.dumps([{"input": given, "output": wanted}]) for given, wanted in (public, private))
    cases = {"public_test_cases": public, "private_test_cases": packed(private)}
    return {"question_content": "Add.", "starter_code": starter, "metadata": json.dumps(metadata)} | cases


# A row, a right program, and what the prompt must say. Each has a test for which 3 is wrong.
LAYOUTS = {
    "humaneval": (
        {"prompt": 'def add(a, b):\n    """Add."""\n', "entry_point": "add", "canonical_solution": "    return a + b\n"}
        | {"test": "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(2, 2) == 4"},
        ADD,
        "def add(a, b):",
    ),
    "mbpp": (
        {"text": "Add.", "code": ADD, "test_list": ["assert add(1, 2) == 3", "assert math.isclose(add(2, 2), 4)"]},
        ADD,
        "assert add(1, 2) == 3",
    ),
    "apps": (apps(SCRIPT, inputs=["1 2\n", "2 2\n#### 1"], outputs=["3\n", "4\n"]), SCRIPT, "standard input"),
    "apps by lines": (apps(SCRIPT, inputs=[["1 2"], ["2 2"]], outputs=[["3"], ["4"]]), SCRIPT, "standard input"),
    "codewars": (apps(ADD, fn_name="add", inputs=[[1, 2], [2, 2]], outputs=[[3], [4]]), ADD, "named `add`"),
    "leetcode": (
        apps(METHOD, "class Solution:", fn_name="add", inputs=[[2, 2]], outputs=[4]),
        METHOD,
        "class Solution",
    ),
    "livecodebench": (live(("1 2", "3"), ("2 2", "4")), SCRIPT, "standard input"),
    "livecodebench calls": (
        live(("1\n2", "3"), ("2\n2", "4"), "class Solution:", func_name="add"),
        METHOD,
        "class Solution",
    ),
}


def acc(program, row):
    response = f"```python\n{program}\n```"
    return compute_score(row["data_source"], response, row["reward_model"]["ground_truth"], row["extra_info"])["acc"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prepared_row_is_scored_with_no_further_flag(bubblewrap, save, convert, tmp_path, layout):
    source, program, said = LAYOUTS[layout]
    (row,), _ = convert(save([source]))
    prompt = row["prompt"][0]["content"]
    assert (row["ability"], said in prompt, prompt.endswith(ASK_FOR_CODE), "2, 2" in prompt) == (
        "code",
        True,
        True,
        False,
    )
    assert (acc(program, row), acc(program.replace("a + b", "3").replace(SCRIPT, "print(3)"), row)) == (1, 0)
    assert (row["target"] is None) == layout.startswith("live")
    assert convert(save([row], "again.jsonl"))[0] == [row]  # in verl's format, as Eurus is
    assert main(["check", str(tmp_path / "out.parquet")]) == 0


@pytest.mark.parametrize(
    ("name", "traces", "said", "right", "wrong"),
    [
        ("method_entry_point", [1, 1, 1], "Return the gap", "class Solution:\n def spread(s, nums): return ", "6"),
        ("human_eval_without_entry_point", [1], "def triple", "def triple(x): return ", "x"),
        ("tests_as_input_output_objects", [0], "standard input", "a, b = map(int, input().split())\n", "print(5)"),
    ],
)
def test_the_files_of_other_layouts(bubblewrap, convert, name, traces, said, right, wrong):
    rows, _ = convert(str(CASES / "files" / f"{name}.jsonl"))
    assert [(row["ability"], len(row["target"] or ())) for row in rows] == [("code", count) for count in traces]
    assert said in rows[0]["prompt"][0]["content"]
    ending = {"6": "max(nums) - min(nums)", "x": "3 * x", "print(5)": "print(a + b)"}[wrong]
    assert (acc(right + ending, rows[0]), acc(right + wrong, rows[0])) == (1, 0)


FAULTS = [json.loads(line) for line in (CASES / "code_faults.jsonl").read_text("utf-8").splitlines()]


@pytest.mark.parametrize(
    "case", [case for case in FAULTS if "seed" not in case["record"]], ids=lambda case: case["kind"]
)
def test_the_labelled_faults(sandbox, save, convert, case):
    (row,), _ = convert(save([case["record"]]))
    assert compute_score("", case["response"], row["reward_model"]["ground_truth"])["acc"] == case["right"]


def test_a_leetcode_row_passes_lists_of_nodes(bubblewrap, save, convert):
    helpers = (
        "from sortedcontainers import SortedList\n"
        "class ListNode:\n def __init__(s, val=0, next=None): s.val, s.next = val, next\n"
        "def nodes(values):\n head = None\n for value in values[::-1]: head = ListNode(value, head)\n return head\n"
        "def values(head):\n while head: yield head.val; head = head.next\n"
    )
    test = "def check(candidate):\n assert list(values(candidate(head=nodes(range(5000))))) == list(range(5000))[::-1]"
    loop = "while head: new, head = ListNode(head.val, new), head.next"
    right = f"class Solution:\n def check(s, head, new=None):\n  {loop}\n  return new"
    source = {"query": "Reverse.", "prompt": helpers, "entry_point": "Solution().check", "test": test}
    (row,), _ = convert(save([source]))
    assert (acc(right, row), acc(right.replace(loop, "new = head"), row)) == (1, 0)


def test_a_tests_own_helpers_are_not_asked_of_the_program(bubblewrap, save, convert):
    tests = ["from math import floor\ndef near(a, b): return floor(a) == b", "assert near(add(1, 2), 3)"]
    (row,), _ = convert(save([{"text": "Add.", "test_list": tests}]))
    assert (acc(ADD, row), acc("add = near = lambda *_: 1", row)) == (1, 0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_rows_that_cannot_be_tested_are_dropped_and_no_pickle_is_loaded(save, convert, tmp_path):
    good = LAYOUTS["livecodebench"][0]
    sources = [
        good | {"private_test_cases": packed(Trap(tmp_path / "ran"))},
        apps("", inputs=[], outputs=[]),
        apps("") | {"input_output": ""},
        apps("", "class Solution:", inputs=["n = 1"], outputs=["1"]),
        {"text": "Pair.", "code": "class Pair: pass", "test_list": ["assert Pair()"]},
        {"text": "Add.", "test_list": [[1, 2]]},
        {"text": "Add.", "test_list": [{"input": "1", "output": ["1", "2"]}]},
    ]
    rows, summary = convert(save([*sources, good]))
    assert (len(rows), len(summary.dropped.counts), (tmp_path / "ran").exists()) == (1, 7, False)


def test_without_a_sandbox_prepare_warns_and_check_refuses(without_sandbox, save, tmp_path, capsys):
    out = str(tmp_path / "out.parquet")
    assert main(["prepare", save([LAYOUTS["apps"][0]]), "--out", out]) == 0
    assert "Warning: 1 traces were kept unjudged" in capsys.readouterr().out
    assert main(["check", out]) == 1
    assert "apt install bubblewrap" in capsys.readouterr().out


@pytest.mark.skipif(not HUMAN_EVAL.exists(), reason="the public data sets are not beside the repository")
def test_each_humaneval_solution_earns_1_and_none_does_without_its_body(sandbox, convert):
    rows, _ = convert(str(HUMAN_EVAL))
    problems = [json.loads(line) for line in gzip.decompress(HUMAN_EVAL.read_bytes()).splitlines()]
    pairs = list(zip(problems, rows, strict=True))
    assert sum(acc(problem["prompt"] + problem["canonical_solution"], row) for problem, row in pairs) == 164
    assert sum(acc(problem["canonical_solution"], row) for problem, row in pairs) == 164
    chat = "{prompt}{canonical_solution}\n```\nFor example:\n```python\nprint({entry_point}())\n```\n```\n1"
    assert sum(acc(chat.format(**problem), row) for problem, row in pairs) == 164
    assert sum(acc(problem["prompt"], row) + acc(problem["prompt"] + "    pass", row) for problem, row in pairs) == 0
