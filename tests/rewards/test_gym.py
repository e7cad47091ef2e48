"""Reasoning Gym, from `prepare` to the reward."""

import ast
import inspect
import itertools
import json
import random
import re
import textwrap
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import reasoning_gym

from support.puzzles import CONSTANTS, OR, SOLVERS, clauses, is_valid_syllogism, new_clauses, parts_of
from verl_brorl.cli import main
from verl_brorl.prepare.gym_rows import GymOptions, Puzzles
from verl_brorl.rewards import compute_score
from verl_brorl.rewards.gym.reward import ASK_FOR_TAGS, GYM, puzzle_gold
from verl_brorl.rewards.gym.tasks import LAX, SANDBOXED, UNSAID, task_names
from verl_brorl.rewards.sandbox.inside.link import pack, unpack

pytestmark = pytest.mark.costly

OFFERED = [task for task in task_names() if task not in LAX]
FAULTS = list(map(json.loads, (Path(__file__).parents[1] / "cases/code_faults.jsonl").read_text("utf-8").splitlines()))


@pytest.fixture
def prepare(tmp_path):
    def prepare(tasks, *flags):
        assert main(["prepare", f"reasoning_gym:{tasks}", "--out", str(tmp_path / "gym.parquet"), *flags]) == 0
        return pq.read_table(tmp_path / "gym.parquet").to_pylist()

    return prepare


def score(answer, row):
    gold = row["reward_model"]["ground_truth"]
    return compute_score(row["data_source"], f"So:\n<answer>\n{answer}\n</answer>", gold, row["extra_info"])


def questions(rows):
    return [row["prompt"][0]["content"].removesuffix(f"\n\n{ASK_FOR_TAGS}") for row in rows]


@pytest.mark.parametrize("task", [task for task in OFFERED if task not in UNSAID])
def test_the_right_answer_has_acc_1_and_wrong_ones_0(prepare, request, task):
    if task in SANDBOXED:
        request.getfixturevalue("bubblewrap")
    rows, entries = (
        prepare(task, "--size", "3", "--seed", "5"),
        list(reasoning_gym.create_dataset(task, size=3, seed=5)),
    )
    assert questions(rows) == [entry["question"].strip() for entry in entries]
    answers = [entry["answer"] or SOLVERS[task](entry["metadata"]) for entry in entries]
    for row, answer, other in zip(rows, answers, answers[1:] + answers[:1], strict=True):
        assert score(answer, row)["acc"] == 1
        wrongs = ["plugh", "-77", "[]", "nan", *([other] if other != answer else [])]
        assert [wrong for wrong in wrongs if wrong != answer and score(wrong, row)["acc"]] == []


WRONG_BUT_PAID = {
    "coin_flip": lambda right: right[:3],
    "decimal_arithmetic": lambda right: f"{float(right) + 0.0009}",
    "game_of_life_halting": lambda right: "plugh",
    "gsm_symbolic": lambda right: f"-{right}",
    "number_format": lambda right: f"{float(right) + 0.009}",
    "number_sorting": lambda right: str([float(number) + 0.9 for number in ast.literal_eval(right)]),
    "pool_matrix": lambda right: re.sub(r"[\d.]+", lambda number: str(float(number[0]) * 1.009), right),
    "puzzle24": lambda right: "1 * 2 * 3 * 4",
    "spell_backward": lambda right: f"{right}xx",
}


@pytest.mark.parametrize("task", LAX)
def test_a_task_that_pays_a_wrong_answer_needs_the_flag(prepare, tmp_path, capsys, task):
    dataset = reasoning_gym.create_dataset(task, size=5, seed=1)
    if task == "string_insertion":
        assert sum(entry["answer"] == entry["question"].split()[-1] for entry in dataset) >= 4
    else:
        assert any(dataset.score_answer(WRONG_BUT_PAID[task](entry["answer"]), entry) > 1 - 1e-9 for entry in dataset)
    assert main(["prepare", f"reasoning_gym:{task}", "--size", "1", "--out", str(tmp_path / "a.parquet")]) == 2
    assert "--keep-lax-tasks" in capsys.readouterr().err
    assert len(prepare(task, "--size", "1", "--keep-lax-tasks")) == 1


def marks(answer, gold):
    return compute_score("", f"<answer>{answer}</answer>", gold)


def old_gold(task, entry):
    """As the first release stored it: with the library's answer, and whatever the premises."""
    kept = {"answer": entry["answer"], "metadata": entry["metadata"]}
    return json.dumps({"gym_task": task, "config": {}, "entry": pack(kept)})


@pytest.mark.parametrize("case", [case for case in FAULTS if "seed" in case["record"]], ids=lambda case: case["kind"])
def test_the_labelled_faults(case):
    task = case["record"]["source"].partition(":")[2]
    (entry,) = reasoning_gym.create_dataset(task, size=1, seed=case["record"]["seed"])
    for gold in puzzle_gold(task, {}, entry), old_gold(task, entry):
        assert compute_score("", case["response"], gold)["acc"] == case["right"]


def test_syllogisms_are_judged_as_a_model_checker_does(prepare):
    rows, mended = prepare("syllogism", "--size", "500"), 0
    entries = reasoning_gym.create_dataset("syllogism", size=500, seed=0)
    for row, question, entry in zip(rows, questions(rows), entries, strict=True):
        assert question == f"{entry['question']}\nAssume that each of these groups has at least one member."
        right, wrong = ("Yes", "No") if is_valid_syllogism(question) else ("No", "Yes")
        for gold in row["reward_model"]["ground_truth"], old_gold("syllogism", entry):
            assert (marks(right, gold)["acc"], marks(wrong, gold)["score"]) == (1, 0)
        mended += right != entry["answer"]
    assert mended == 59


def test_every_form_of_syllogism_and_inversion():
    def statements(*pairs):
        forms = "All {} are {}", "No {} are {}", "Some {} are {}", "Some {} are not {}"
        return [form.format(*pair) for form in forms for pair in pairs]

    for form in itertools.product(statements("ab", "ba"), statements("bc", "cb"), statements("ac", "ba", "cb")):
        entry = {"answer": "Yes", "metadata": dict(zip(("premise1", "premise2", "conclusion"), form, strict=True))}
        assert marks("Yes", old_gold("syllogism", entry))["acc"] == is_valid_syllogism(". ".join(form)), form


def test_a_conclusion_must_need_several_premises():
    for entry in reasoning_gym.create_dataset("propositional_logic", size=60, seed=0):
        gold, metadata = old_gold("propositional_logic", entry), entry["metadata"]
        new = list(new_clauses(metadata))
        assert [clause for clause in clauses(metadata["variables"]) if marks(clause, gold)["acc"]] == new
        assert (GYM.gold_problem(gold, False) is None) == bool(new)
        forms = ["{0}", "¬¬{0}", "{0} ∧ {1}", "{0} | {1}", "{0} ↔ {1}", "¬({0} → ¬{1})", "P → {0}", "({0} ∧ {1}) | Q"]
        forms += ["({0} ∧ P) | ({1} ∧ ¬P)", "P | ¬P", "P ∧ ¬P", "P → P", " ∧ ".join(metadata["premises"])]
        for form, pair in itertools.product(forms, itertools.permutations(metadata["premises"], 2)):
            assert marks(form.format(*pair).replace("|", OR), gold)["score"] == 0, (form, pair)


def test_conclusions_of_other_forms():
    metadata = {"premises": ["(P → Q)", "(Q → R)", "(R → P)"], "variables": ["P", "Q", "R"]}
    gold = old_gold("propositional_logic", {"answer": None, "metadata": metadata})
    right = ["P → R", "(P ↔ Q).", "¬(P ∧ ¬R)", "(P → Q) ∧ (P → R)"]
    wrong = ["P", "¬Q → ¬P", "(P → R) ∧ P", "P → S", "P →", "¬" * 998 + "P", "(" * 20_000]
    assert [answer for answer in right + wrong if marks(answer, gold)["score"]] == right


def test_logic_puzzles_without_a_conclusion_are_dropped(prepare, tmp_path, capsys):
    rows = prepare("propositional_logic", "--size", "20", "--val-size", "4")
    assert "premises contradict each other" in capsys.readouterr().out
    entries = reasoning_gym.create_dataset("propositional_logic", size=20, seed=0)
    kept = [entry for entry in entries if SOLVERS["propositional_logic"](entry["metadata"])]
    assert questions(rows) == [f"{entry['question']}\n{UNSAID['propositional_logic']}" for entry in kept]
    assert len(pq.read_table(tmp_path / "gym_val.parquet")) == 4


@pytest.mark.parametrize(
    ("task", "gold", "rights", "wrongs"),
    [
        ("simple_geometry", "48", ["48.0", "48°", "+48", "48.", "48.0 degrees.", r"$\boxed{48^\circ}$"], ["48.01"]),
        ("simple_geometry", "48", [], ["-48", "4,8", "48 or 49", "48 rad", "480", "4 8"]),
        ("lcm", "1200", ["1,200", "**1200**", "1200.00"], ["1.200", "1200°", "12,00", "1200%", "1200!"]),
        ("basic_arithmetic", "-7", ["\N{MINUS SIGN}7", "-7.0"], ["7", "+7", "--7"]),
        ("base_conversion", "1e1", ["1e1."], ["10", "1"]),
        ("base_conversion", "10", ["10."], ["1e1"]),
        ("base_conversion", "", ["0"], [""]),
        ("ab", "", ["", '""'], ["A#", "0"]),
        ("ab", "A#", [], ["", "."]),
        ("ransom_note", "True", ["true", "True."], ["1", "False", "True or False"]),
        ("rotate_matrix", "1 2\n3 4", ["1  2 \n 3 4"], ["1 2 3 4", "12\n34"]),
        ("list_functions", "[1, 0]", ["[1,0]"], ["[true, false]", "[10]", "[0, 1]"]),
        ("number_filtering", "['1.50', '-2']", ['["1.50", "-2"]', "[1.5, -2]"], ["['1.5', '2']"]),
        ("codeio", '{"a": [], "b": 1}', ['{"b":1.0,"a":[]}'], ['{"a": {}, "b": 1}', '{"a": [], "b": "1"}']),
        ("codeio", '"a b"', [], ['"a  b"']),
        ("game_of_life", "[[0,1]]", ["[[0, 1]]"], ["[[0,1,1]]", "[[0,1],[1,1]]"]),
        ("figlet_font", "ABCDEFGHIJK", ["abcdefghijk"], ["ABCDEFGHIJX"]),
        ("polynomial_equations", "0.0, 1.5", ["1.50, 0"], ["0, 1.5, 7/2"]),
    ],
)
def test_other_ways_to_write_an_answer(task, gold, rights, wrongs):
    gold = old_gold(task, {"answer": gold, "metadata": {}})
    assert [answer for answer in rights + wrongs if marks(answer, gold)["acc"]] == rights


def test_countdown_takes_only_an_exact_result_of_the_four_operations(bubblewrap):
    metadata = {"numbers": [5, 100, 1, 90, 80], "target": 500}
    gold = old_gold("countdown", {"answer": None, "metadata": metadata})
    assert [marks(f"5*100 + {rest}", gold)["acc"] for rest in ("1/90/80", "1//90*80")] == [0, 0]
    gold = old_gold("countdown", {"answer": None, "metadata": {**metadata, "target": 510}})
    assert marks("5/1*100 + -(80 - 90).", gold)["acc"] == 1


# Their answer is one of a few classes, or a name, which the question holds.
CHOICES = {
    *("acre", "circuit_logic", "color_cube_rotation", "course_schedule", "isomorphic_strings", "mahjong_puzzle"),
    *("needle_haystack", "ransom_note", "self_reference", "syllogism", "zebra_puzzles"),
}
SLOW_TO_MAKE = {"futoshiki", "knight_swap", "rush_hour", "sokoban", "zebra_puzzles"}
# Their scorers skip words, which can be no second answer.
SKIPS_WORDS = {"kakurasu", "knights_knaves", "rush_hour", "survo"}


def essence(answer):
    tokens = re.findall(r"-?\d+(?:\.\d+)?|[^\W\d]+|[#✅❌]", answer.lower().removesuffix(" days"))
    return [float(token) if token[-1].isdigit() else token for token in tokens]


@pytest.mark.slow
@pytest.mark.parametrize("task", OFFERED)
def test_answers_that_need_no_reasoning_earn_nothing_and_harmless_rewritings_all(request, task):
    if task in SANDBOXED:
        request.getfixturevalue("bubblewrap")
    size = 4 if task in SANDBOXED | SLOW_TO_MAKE else 30
    rows = [row for _, row in Puzzles(f"reasoning_gym:{task}", GymOptions(size, seed=1)).training().rows]
    rows = [row for row in rows if not GYM.gold_problem(row["ground_truth"], False)]
    constants, copied = Counter(), 0
    for row in rows:
        gold, parts = row["ground_truth"], parts_of(row["prompt"])
        entry = unpack(json.loads(gold)["entry"])
        right = SOLVERS[task](entry["metadata"]) if task in SOLVERS else entry["answer"].strip()
        if task in SANDBOXED:
            parts = random.Random(0).sample(parts, 20)
        paid = {answer for answer in {*CONSTANTS, *parts} if marks(answer, gold)["acc"]}
        rights = new_clauses(entry["metadata"]) if task == "propositional_logic" else [right]
        essences = list(map(essence, rights))
        assert [answer for answer in paid if essence(answer) not in essences] == [], right
        constants.update(paid.intersection(CONSTANTS))
        copied += bool(paid.intersection(parts))

        rewritings = [right, f"{right.removesuffix('.')}." if right else "", right.replace("\n", " \n")]
        if re.fullmatch(r"\d+", right):
            rewritings += [f"{right}.0", f"+{right}", f"{int(right):,}", f"${right}$"]
        assert [answer for answer in rewritings if not marks(answer, gold)["acc"]] == []
        hedges = [] if task in SKIPS_WORDS else [f"{right} or 7 plugh", f"{right}, 7"]
        assert [answer for answer in hedges if marks(answer, gold)["acc"]] == []
    assert max(constants.values(), default=0) <= 0.75 * len(rows)
    assert task in CHOICES or copied <= 0.75 * len(rows)


def test_every_scorer_that_evaluates_an_answer_is_sandboxed():
    sources = {task: inspect.getsource(reasoning_gym.factory.DATASETS[task][0].score_answer) for task in task_names()}
    evaluating = re.compile(r"\b(?:eval|exec|parse_expr|sympify)\((?!entry|metadata)")
    assert {task for task, source in sources.items() if evaluating.search(textwrap.dedent(source))} == SANDBOXED


@pytest.mark.parametrize("task", sorted(SANDBOXED))
def test_an_answer_that_is_code_earns_nothing(bubblewrap, tmp_path, task):
    entry = reasoning_gym.create_dataset(task, size=1, seed=1)[0]
    row = {"data_source": task, "reward_model": {"ground_truth": puzzle_gold(task, {}, entry)}, "extra_info": {}}
    forged = "os.ftruncate(3, 0), os.pwrite(3, b'{\"value\": 1}', 0), os.write(4, b'.'), os.read(4, 1)"
    for code in f"(lambda os: ({forged}))(__import__('os'))", f"open({str(tmp_path / 'ran')!r}, 'w')", "oracle_answer":
        assert score(code, row)["score"] == 0
    assert not (tmp_path / "ran").exists()


def test_partial_credit_is_no_right_answer_and_needs_the_tags(prepare):
    (row,), (entry,) = prepare("gcd", "--size", "1"), reasoning_gym.create_dataset("gcd", size=1, seed=0)
    outcome = score(f"{entry['answer']}0", row)
    assert (outcome["score"] > 0, outcome["acc"]) == (True, 0)
    for response in entry["answer"], f"<answer>{entry['answer']}", f"<think><answer>{entry['answer']}</answer>":
        assert compute_score("", response, row["reward_model"]["ground_truth"])["score"] == 0


def test_the_scorer_has_the_tasks_own_config(prepare):
    config = {"min_word_length": 3, "max_word_length": 3}
    (row,) = prepare("word_ladder", "--size", "1", "--task-config", f'{{"word_ladder": {config}}}'.replace("'", '"'))
    assert score(reasoning_gym.create_dataset("word_ladder", size=1, seed=0, **config)[0]["answer"], row)["acc"] == 1


def test_validation_holds_other_puzzles_even_where_there_are_few(prepare, tmp_path):
    config = '{"gcd": {"max_value": 12}}'
    rows = prepare("gcd,lcm", "--size", "60", "--seed", "1", "--val-size", "21", "--task-config", config)
    held_out = pq.read_table(tmp_path / "gym_val.parquet").to_pylist()
    assert [row["data_source"] for row in held_out] == ["reasoning_gym/gcd"] * 11 + ["reasoning_gym/lcm"] * 10
    assert (len(rows), set(questions(rows)) & set(questions(held_out))) == (120, set())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reasoning_gym:gdc", "--size", "1"], "nearest are gcd"),
        (["reasoning_gym:gcd"], "--size"),
        (["reasoning_gym:gcd", "--size", "1", "--task-config", '{"lcm": {}}'], "no source generates"),
        (["reasoning_gym:gcd", "--size", "1", "--task-config", '{"gcd": {"most": 1}}'], "does not suit gcd"),
        (["rows.jsonl", "--size", "1"], "apply only to reasoning_gym"),
    ],
)
def test_refusals(tmp_path, capsys, arguments, message):
    assert main(["prepare", *arguments, "--out", str(tmp_path / "a.parquet")]) == 2
    assert message in capsys.readouterr().err


def test_making_a_puzzle_leaves_no_file_in_the_users_folder(prepare, tmp_path, monkeypatch):
    dataset = reasoning_gym.factory.DATASETS["codeio"][0]
    make = dataset.__getitem__
    monkeypatch.setattr(dataset, "__getitem__", lambda self, index: Path("litter").touch() or make(self, index))
    monkeypatch.chdir(tmp_path)
    assert len(prepare("codeio", "--size", "1")) == 1
    assert not (tmp_path / "litter").exists()
