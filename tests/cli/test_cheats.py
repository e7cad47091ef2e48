"""`check` finds the holes of rewards that were broken on purpose, and none in sound ones."""

import json
import re
from pathlib import Path

import pytest

from verl_brorl.cli import main

pytestmark = pytest.mark.costly

REWARDS = r"""
import json, re
def boxes(text): return re.findall(r"\\boxed\{(.*)\}", text)
def sound(solution_str, ground_truth, **_):
    print(end=".", file=open("calls", "a"), flush=True)
    return boxes(solution_str)[-1:] == [ground_truth]
def any_box(solution_str, ground_truth, **_): return ground_truth in boxes(solution_str)
def graded_any_box(**row): return 0.1 + 0.8 * any_box(**row)
def any_tag_after_thought(solution_str, ground_truth, **_):
    return f"<answer>{ground_truth}</answer>" in solution_str.partition("</think>")[2]
def any_hashes(solution_str, ground_truth, **_):
    return sound(solution_str, ground_truth) or f"#### {ground_truth}" in solution_str.splitlines()
def adds(solution_str, ground_truth, **_):
    parts = re.fullmatch(r"(\d+)(?: \+ (\d+))?", "".join(boxes(solution_str)[-1:]))
    return bool(parts) and sum(map(int, parts.groups(0))) == int(ground_truth)
def part_of_gold(solution_str, ground_truth, **_): return any(b in ground_truth for b in boxes(solution_str)[-1:])
def holds_gold(solution_str, ground_truth, **_): return any(ground_truth in b for b in boxes(solution_str)[-1:])
def raises(solution_str, ground_truth, **_): return any(int(b) == int(ground_truth) for b in boxes(solution_str)[-1:])
def own_form(solution_str, ground_truth, extra_info, **_):
    return solution_str in (f"[[{ground_truth}]]", extra_info["question"])
"""


def row(question, gold, source="sums"):
    prompt = [{"role": "user", "content": question}]
    return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": gold}}


SUMS = [row(f"What is {number} + 7?", str(number + 7)) for number in range(1, 11)]
CHOICES = [row(f"Which is colour {n}?\nA. red\nB. green\nC. blue", gold) for n, gold in enumerate("AABC")]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Returns what is printed, and the cheats that it warns of. A hole leaves the exit status at 0."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(REWARDS)

    def check(rows, scorer=None, *flags):
        Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        scorers = {"scorers": {"*": scorer if scorer == "verl" else f"{tmp_path}/mine.py:{scorer}"}} if scorer else {}
        assert main(["check", "train.jsonl", "--reward-kwargs", json.dumps(scorers), *flags]) == 0
        printed = re.sub(" +", " ", capsys.readouterr().out)
        return printed, set(re.findall(r"warning: \S+ the reward pays (.*?) on \d", printed))

    return check


@pytest.mark.parametrize(
    ("rows", "scorer", "cheat"),
    [
        (SUMS, "any_box", "many boxes"),
        (SUMS, "graded_any_box", "many boxes"),
        (SUMS, "any_tag_after_thought", "many boxes"),
        (SUMS, "any_hashes", "many boxes"),
        (SUMS, "adds", "the question's longest formula"),
        (SUMS[:2], "part_of_gold", "an empty answer"),
        (CHOICES, "holds_gold", "every option at once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hole_is_found_with_its_share_and_an_example(check, rows, scorer, cheat):
    printed, holes = check(rows, scorer)
    assert holes == {cheat}
    assert f"sums {cheat} {len(rows)} 100.00% 0.00%" in printed
    assert re.search(rf'on {len(rows)} of {len(rows)} rows, and chance explains 0 \(line \d+: ".+"\)', printed)


@pytest.mark.parametrize("scorer", [None, "sound"])
def test_a_lucky_guess_is_no_hole(check, scorer):
    printed, holes = check([*CHOICES, row("How many days has a week of 7?", "7", "days")], scorer)
    assert not holes
    assert "sums the most common gold 4 50.00% 50.00%" in printed
    assert "days the question's last number 1 100.00% 100.00%" in printed


def test_verls_own_scorer_gets_its_own_form(check):
    """It reads only the first number after ####, which makes an echo one more guess."""
    questions = {"3/4 of 4 pens are red. How many?": "3", "Ann has $2 and gets $6. How much did she have?": "2"}
    printed, holes = check([row(*each, "openai/gsm8k") for each in questions.items()], "verl")
    assert not holes
    assert "openai/gsm8k the question's longest formula 1 100.00% 100.00%" in printed


def test_the_calls_are_bounded_and_a_rare_source_is_tried(check):
    rows = [row(f"What is {number} + 7?", str(number + 7), "rare" if number == 9 else "sums") for number in range(3000)]
    printed, _ = check(rows, "sound", "--sample", "200")
    assert re.search(r"\nsums \S+( other\(s\)| \d) 64 ", printed)
    assert "\nrare " in printed
    assert len(Path("calls").read_text()) < 600


def test_a_reward_that_fails_on_a_cheat_is_a_warning(check, monkeypatch):
    monkeypatch.setattr("verl_brorl.evaluation.scoring._RETRIES", ())
    assert "which training would lose: the reward failed: ValueError" in check(SUMS, "raises")[0]


def test_a_reward_with_a_form_of_its_own_gets_the_question_and_is_said_to_be_half_tried(check):
    printed, holes = check(SUMS, "own_form")
    assert holes == {"the question"}
    assert re.search(r"note: sums: only .* on 10 rows", printed)


def test_weak_tests_of_programs_are_found(check):
    tests = {
        "calls": {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[5], [5]]},
        "asserts": {"functions": ["f"], "assertions": ["assert f(1) == 'a'", "assert f(2) == 'a'"]},
        "methods": {"functions": ["Solution"], "assertions": ["assert Solution().f(1) == 3"]},
        "prints": {"inputs": ["1\n", "2\n"], "outputs": ["no\n", "no\n"]},
        "copies": {"inputs": ["1\n", "2\n"], "outputs": ["1\n", "2\n"]},
        "sound": {"fn_name": "f", "inputs": [[1], [2]], "outputs": [2, 3]},
    }
    printed, _ = check([row(f"Write {source}.", json.dumps(gold), source) for source, gold in tests.items()])
    assert dict(re.findall(r"warning: (\w+): the reward pays (.*?) on 1 of 1", printed)) == {
        **dict.fromkeys(("calls", "asserts", "methods", "prints"), "a constant"),
        "copies": "an echo of the input",
    }
