"""`report` and `prepare` on the dumps of stock verl. tests/e2e/test_stock_dumps.py has those of a real run."""

import csv
import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.simulated import QWEN, dump
from support.visits import key
from verl_brorl.cli import main
from verl_brorl.files.records import ProblemName, append_names
from verl_brorl.run_log import ProblemCount, RunLog

pytestmark = [pytest.mark.costly, pytest.mark.usefixtures("no_plots", "report")]

TEMPLATES = {
    "Qwen": QWEN,
    "Llama": "system\n\nCutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\nuser\n\n{}assistant\n\n",
    "R1": "<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c><think>\n",
    "none": "{}",
}
REWARDS = {
    "0 and 1": lambda right: float(right),
    "-1 and 1": lambda right: 2.0 * right - 1,
    "a dict": lambda right: {"score": 0.2 + right / 2, "acc": bool(right), "pred": "7", "reward": 3},
}


def problems():
    rows = csv.DictReader(Path("p.csv").read_text().splitlines(keepends=True))
    return {re.search("Q.", row["text"])[0]: (row["status"], row["history"]) for row in rows}


@pytest.mark.parametrize(
    ("has_uid", "reward"), [(True, "0 and 1"), (True, "-1 and 1"), (False, "-1 and 1"), (False, "a dict")]
)
def test_a_stalled_stock_run_is_told_its_dead_prompts_its_waste_and_one_flag(report, has_uid, reward):
    for step in range(1, 25):
        a, b, c, d = "abcd" if step % 2 else "efgh"
        verdicts = {f"Q{a}": [0] * 4, f"Q{b}": [0] * 4, f"Q{c}": [1] * 4, f"Q{d}": [0, 1, 0, 0]}
        dump("run", step, {name: list(map(REWARDS[reward], each)) for name, each in verdicts.items()}, has_uid=has_uid)
    printed = report("run", "--prompts", "p.csv", details=False)
    assert "run has stalled" in printed
    assert re.search(r"4 of its 8 training .*50%.*never solved", printed)
    assert "75% of its latest rollouts taught nothing" in printed
    assert sorted(re.findall(r"train never solved (\w+) 12 0.0%", printed)) == ["Qa", "Qb", "Qe", "Qf"]
    assert re.findall(r"[+\w.]+=\w+", printed) == ["+method=adaptive"]
    assert "Caution" not in printed
    assert problems()["Qd"][1].startswith("step 1: 1/4; step 3: 1/4")
    page = Path("brorl_report.html").read_text()
    assert ("Reward: acc" in page, page.count('<pre class="right">It is so.')) == (reward == "a dict", 2)


def test_rows_that_are_no_first_rollouts_and_rows_that_are_damaged(report):
    ours = {"is_expert": False, "is_later": False, "prefix_len": 0, "correct": False, "score": 0}
    expert, retried = ours | {"is_expert": True, "correct": True}, ours | {"is_later": True, "correct": True}
    turns = [{"uid": f"u_{n}_{turn}", "score": n * turn, "input": f"Q{'cx'[turn]}"} for n in (0, 1) for turn in (0, 1)]
    padding = {"uid": f"pad{'0' * 32}_0_0", "input": "", "score": 0}
    dump("run", 1, {"Qa": [ours, ours, expert], "Qb": [0, float("nan")], "Qc": turns, "": [padding]})
    dump("run", 2, {"Qa": [retried, ours | {"is_later": True}], "Qb": [0, 0]})
    with open("run/2.jsonl", "ab") as file:
        file.write('{"input": "é'.encode()[:-1])
    Path("run/3.jsonl").touch()
    printed = report("run", "--prompts", "p.csv")
    assert problems() == {
        "Qa": ("always solved", "step 1: 0/2; step 2: +1/2"),
        "Qb": ("never solved", "step 1: 0/1; step 2: 0/2"),
        "Qc": ("always solved", "step 1: 1/2"),
    }
    assert re.search(r"\b1 dumped row.*torn", printed)
    assert re.search(r"\b1 dumped row.*finite score", printed)


def test_partial_scores_teach_and_need_a_threshold(report):
    dump("run", 1, {"Qa": [0, 0.1], "Qb": [0.9, 0.9], "Qc": [0, 0], "Qd": [0, 0.9]})
    printed = report("run")
    assert "50% of its latest rollouts taught nothing" in printed
    assert re.search(r"4 of its 4 training.*4 train rollout.*--right-at", printed, re.S)
    printed = report("run", "--right-at", "0.9")
    assert ("2 of its 4 training" in printed, "Caution" in printed) == (True, False)


def test_a_run_that_resumed_on_another_day_keeps_its_problems(report):
    dump("run", 5, {"Qa": [0, 0]}, template=TEMPLATES["Llama"])
    dump("run", 6, {"Qa": [0, 1]}, template=TEMPLATES["Llama"].replace("26 Jul", "27 Jul"))
    assert "4 step(s) are not in the log" in report("run", "--prompts", "p.csv")
    assert problems() == {"Qa": ("newly solved", "step 5: 0/2; step 6: 1/2")}


@pytest.mark.parametrize("has_uid", [True, False])
def test_validations_alone(report, has_uid):
    for step in 10, 20:
        dump("val", step, {"Qa": [0, 0], "Qb": [1, step // 20]}, has_uid=has_uid, is_validation=True)
    printed = report("val", details=False)
    assert "50.0% at step 20, against 25.0% at step 10" in printed
    assert "val never solved Qa" in printed
    assert "trainer.rollout_data_dir" in printed


def stock_run(steps=8):
    """It solves one more of 30 problems at each step, for 4 rollouts."""
    for step in range(steps + 1):
        scores = {f"What is {n}+1?": [int(n < step)] for n in range(30)}
        dump("stock/val", step, scores | {"Unknown to the others": [1]}, is_validation=True)
        if step:
            dump("stock/train", step, {"Qa": [0, 1], "Qb": [0, 0]})


def our_run(solved, start=0, **origin):
    """A step has 8 rollouts."""
    log = RunLog("ours", start, **origin)
    append_names(Path("ours"), [ProblemName("val", key(n), "sums", n, f"What is  {n}+1?") for n in range(30)])
    for step, count in enumerate(solved, start + 1):
        log.record_step(step, seconds=1, generated_tokens=1, rollouts=8, accuracy=0.5, trained_tokens={})
        log.record_validation(step, [ProblemCount("sums", key(n), 1, int(n < count)) for n in range(30)])


@pytest.mark.parametrize("control", [["stock"], ["stock/train", "stock/val"], ["stock/val", "stock/train"]])
def test_a_stock_run_is_the_control_at_equal_rollouts(report, control):
    stock_run()
    our_run([5, 10, 15])
    printed = report(*control, "ours")
    assert re.match(r"ours scores above stock\S* at equal rollouts: \+30.0 points.*other seeds may not", printed)
    assert "sums pass@1 30 20.0% 50.0% +30.0" in printed
    assert re.search(r"Caution: up to 1 problem.*left out", printed)


def test_a_run_that_continues_a_stock_checkpoint_pays_for_the_steps_before(report):
    stock_run()
    our_run([7], start=4, parent=Path("checkpoints").resolve())
    assert "stock 1 24 20.0% - - -\nours 1 24 23.3% +3.3" in report("stock", "ours")


def prepare(rows, *flags):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["prepare", "in.jsonl", "--out", "out.parquet", "--no-verify", *flags]) == 0
    return [row["extra_info"]["index"] for row in pq.read_table("out.parquet").to_pylist()]


@pytest.mark.parametrize("template", TEMPLATES)
def test_prepare_picks_rows_by_their_text_and_takes_no_part_of_one_for_it(capsys, template):
    scores = {"1+1?": [0, 0], "11+1?": [0, 1], "Let x be 3. 2+2?": [0, 0], "Why not\n so?": [0, 0]}
    scores |= {("Guess?", "4"): [0, 0], ("Guess?", "5"): [1, 1]}
    dump("run", 1, scores, template=TEMPLATES[template])
    texts = [("11+1?", 1), ("1+1?", 1), ("2+2?", 1), ("Why not so?", 1), ("Guess?", 5), ("Guess?", 4), ("Why", 1)]
    rows = [{"problem": text, "answer": str(gold)} for text, gold in texts]
    assert prepare(rows, "--pass-rates", "run", "--max-pass-rate", "0") == [1, 3, 5]
    assert "2  no dumped prompt is this row's" in capsys.readouterr().out


def test_prepare_tells_system_messages_apart_and_reads_validations():
    chats = {
        f"system\n{system}\nuser\nWhy?\nassistant\n": [score] for system, score in (("Be brief.", 0), ("Think.", 1))
    }
    dump("val", 0, chats, template="{}", is_validation=True)
    rows = [
        {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}], "answer": "1"}
        for system in ("Think.", "Be brief.", "Sing.")
    ]
    assert prepare(rows, "--pass-rates", "val", "--max-pass-rate", "0") == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs"], "dumps of several runs"),
        (["runs/a", "--cost", "time"], "hold no time"),
        (["ours", "--right-at", "0.5"], "--right-at is for the dumps"),
        (["other"], "1.jsonl, line 1"),
        (["empty"], "no whole row"),
        (["."], "trainer.rollout_data_dir"),
    ],
)
def test_refusals(capsys, arguments, message):
    for folder in "runs/a", "runs/b", "in/other", "in/empty":
        dump(folder, 1, {} if "empty" in folder else {"Qa": [0]})
    Path("in/other/1.jsonl").write_text('{"question": 1}')
    our_run([1])
    first, *flags = arguments
    assert main(["report", f"in/{first}" if first in ("other", "empty") else first, *flags]) == 2
    assert message in capsys.readouterr().err
