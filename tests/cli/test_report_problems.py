"""What `report` says of each problem, and of a run's progress."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.visits import key, log_visits, method
from verl_brorl.cli import main
from verl_brorl.files.records import ProblemName, append_names
from verl_brorl.record.table import make_visits
from verl_brorl.run_log import Gaps, ProblemCount, RunLog, visit_columns

pytestmark = [pytest.mark.costly, pytest.mark.usefixtures("no_plots", "report")]

# The right ones of 8 rollouts, at each of four visits.
FATES = {
    "never solved": [0, 0, 0, 0],
    "newly solved": [0, 0, 1, 2],
    "forgotten": [8, 8, 0, 0],
    "sometimes solved": [1, 0, 1, 0],
    "always solved": [8, 1, 8, 8],
}


def validate(log, step, correct, samples=8, **known):
    log.record_validation(step, [ProblemCount("m", key(n), samples, c) for n, c in enumerate(correct)], **known)


def five_fates(log, steps=(1, 2, 3, 4)):
    for step in steps:
        log_visits(log, step, {key(n): fate[step - 1] for n, fate in enumerate(FATES.values())})
        validate(log, step, [fate[step - 1] for fate in reversed(FATES.values())])


def name(folder, texts, partition="train"):
    append_names(Path(folder), [ProblemName(partition, key(n), "m", 70 + n, text) for n, text in enumerate(texts)])


def written(path="p.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_status_is_counted_and_named_in_the_terminal_the_page_and_the_files(report):
    five_fates(RunLog("run", 0))
    name("run", ["stale"] * 5)
    name("run", [f"is {fate}?" for fate in FATES])
    name("run", [f"val {fate}?" for fate in reversed(FATES)], "val")
    printed, page = report("run", "--prompts", "p.csv", "--json", "a.json"), Path("brorl_report.html").read_text()
    header = "step visited never solved newly solved forgotten sometimes solved solved at each visit"
    counts = f"{header}\n1 5 2 0 0 0 3\n2 5 2 0 0 1 2\n3 5 1 1 1 1 1\n4 5 1 1 1 1 1\n"
    assert f"Training problems of run\n{counts}" in printed
    assert f"Validation problems of run\n{counts}" in printed
    for n, fate in enumerate(FATES):
        label = fate.replace("always solved", "solved at each visit")
        assert f"train {label} m {70 + n} is {fate}? 4" in printed
        assert f"val {label} m {74 - n} val {fate}? 4" in printed
        assert f">is {fate}?<" in page
        assert page.count(f" problems: {label}") == 2
    assert [row["status"] for row in written()] == [*FATES, *reversed(FATES)]
    assert list(written()[1].values()) == [
        *("run", "train", "m", "71", key(1), "newly solved", "4", "0.09375", "3", "4"),
        *("step 1: 0/8; step 2: 0/8; step 3: 1/8; step 4: 2/8", "is newly solved?"),
    ]
    training = json.loads(Path("a.json").read_text())[-1]["problems"]["train"]
    assert training["steps"][-1] == {"step": 4, "accuracy": 46 / 160} | dict.fromkeys(FATES, 1)
    assert [(each["index"], each["status"]) for each in training["examples"]] == list(enumerate(FATES, 70))
    report("run", "--prompts", "p.parquet")
    rows = pq.read_table("p.parquet").to_pylist()
    assert [{name: "" if cell is None else str(cell) for name, cell in row.items()} for row in rows] == written()


@pytest.mark.parametrize(("seed", "samples"), [(0, 1), (1, 8), (2, 64)])
def test_a_frozen_model_forgets_nothing_and_a_damaged_one_does(report, seed, samples):
    rng = np.random.default_rng(seed)
    rates = rng.beta(0.4, 0.6, 400)
    for run, later in ("frozen", rates), ("damaged", rates * (np.arange(400) >= 100)):
        log = RunLog(run, 0)
        for step in range(1, 41):
            draws = rng.binomial(samples, rates if step <= 20 else later, (2, 400))
            log_visits(log, step, {key(n): (samples, right, 0, 0) for n, right in enumerate(draws[0])})
            validate(log, step, draws[1], samples)
    printed = report("frozen", "--json", "a.json")
    problems = json.loads(Path("a.json").read_text())[-1]["problems"]
    assert [each["steps"][-1]["forgotten"] for each in problems.values()] == [0, 0]
    assert problems["val"]["steps"][-1]["sometimes solved"] > 50
    assert not re.search(r"\blost\b|has forgotten|(train|val) forgotten|worse|improving", printed)
    assert "It has stalled." in printed or samples == 1
    assert "it has forgotten" in report("damaged", "--prompts", "p.csv")
    forgotten = [int(row["id"], 16) for row in written() if row["status"] == "forgotten"]
    assert len(forgotten) > 40
    assert np.mean(np.array(forgotten) >= 100) < 0.05


def test_it_says_when_visits_are_too_few(report):
    log = RunLog("run", 0)
    log_visits(log, 1, {key(0): 1, key(1): 0})
    validate(log, 0, [1, 1, 0], samples=1)
    validate(log, 1, [0, 1, 0], samples=1)
    printed = report("run")
    assert "* Each problem has one visit, which is too few" in printed
    assert "1 3 1 0 0 1 1\n* 2 solved problem(s) have too few samples" in printed
    assert "too little to tell whether it has stalled" in printed
    log_visits(log, 2, {key(0): 1})
    assert "1 problem(s) have one visit" in report("run")


def test_other_sampling_and_the_verifiers_faults_are_named_beside_the_statuses(report):
    log = RunLog("run", 0)
    for step in range(3):
        validate(log, step, [1], sampling={"temperature": step % 2}, gaps={"m": Gaps(timeouts=step % 2)})
    printed = report("run")
    assert "sampling settings changed" in printed
    assert re.search(r"verifier.*can change a status", printed)


@pytest.mark.parametrize("fate", ["there", "moved", "gone"])
def test_a_continued_run_starts_from_its_parents_visits_up_to_the_fork(report, fate):
    five_fates(RunLog("whole", 0))
    parent = RunLog("parent", 0)
    five_fates(parent, (1, 2))
    log_visits(parent, 3, {key(0): 8, key(9): 8})
    name("parent", FATES)
    five_fates(RunLog("child", 2, parent=Path("parent" if fate == "there" else "old/parent").resolve()), (3, 4))
    if fate == "gone":
        Path("parent").rename("elsewhere")
    printed = report("whole", "child", "--prompts", "p.csv")
    whole, child = (
        [(row["status"], row["history"]) for row in written() if row["run"] == run] for run in ("whole", "child")
    )
    assert (child == whole) == ("child: continues parent" in printed) == (fate != "gone")
    assert ("2 step(s) are left out" in printed) == (fate == "gone")
    assert written()[10]["text"] == ("" if fate == "gone" else "never solved")


def test_a_record_that_starts_from_an_evaluation(report):
    evaluated = visit_columns(make_visits([(key(7), 64, 3, 0, 0), (key(1), 64, 0, 0, 0)]))
    log_visits(RunLog("run", 0, visits=evaluated), 1, {key(1): (8, 0, 56, 2)})
    printed = report("run", "--prompts", "p.csv", "--json", "a.json")
    assert "1 1 0 1 0 0 0\n" in printed
    assert "1 of its problems are left out" in printed
    assert [(row["partition"], row["history"]) for row in written()] == [
        ("evaluated", "step 0: 3/64"),
        ("train", "step 0: 0/64; step 1: 0/8+2/56"),
    ]
    (row,) = json.loads(Path("a.json").read_text())
    assert (row["mean"], row["problems"]["train"]["steps"][0]["newly solved"]) == (None, 1)


def test_an_older_log_has_statuses_for_validation_and_an_evaluation_has_its_own_texts(report):
    log = RunLog("old", 0)
    log.record_step(1, seconds=1, generated_tokens=1, rollouts=8, accuracy=0.1, groups={"all_wrong": 0.9})
    validate(log, 1, [0])
    validate(RunLog("eval", 0, evaluated="model"), 0, [0])
    rates = {"data_source": ["m"], "index": [5], "prompt": ["Why?"], "problem": [key(0)]}
    pq.write_table(pa.table(rates), "eval/pass_rates.parquet")
    printed = report("old", "eval")
    assert "old: its training problems have no statuses" in printed
    assert f"val never solved m - (id {key(0)})" in printed
    assert "val never solved m 5 Why?" in printed
    assert "gets no advice on methods" in printed
    assert "Try" not in printed


def test_users_text_stays_text(report):
    texts = ["=1+1", "\t@SUM(A1)", "<script>x</script>\x1b[2J\n\udcff", "a;=2", "-1" + "x" * 500]
    five_fates(RunLog("run", 0))
    name("run", texts)
    printed = report("run", "--prompts", "p.csv")
    assert "<script>x</script>\\x1b[2J \\udcff" in printed
    assert "x" * 100 not in printed
    assert "<script" not in Path("brorl_report.html").read_text()
    escaped = [text.replace("\udcff", "\\udcff") for text in texts]
    assert [row["text"] for row in written()[:5]] == ["'" * (n in (0, 1, 4)) + text for n, text in enumerate(escaped)]
    assert '"a;=2"' in Path("p.csv").read_text()
    report("run", "--prompts", "p.parquet")
    report("run", "--prompts", "p.parquet")
    assert pq.read_table("p.parquet")["text"].to_pylist()[:5] == escaped


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["run", "--prompts", "p.txt"], "ends in .csv or .parquet"),
        (["run", "--prompts", "p.csv", "--csv", "./p.csv"], "different files"),
        (["run", "--prompts", "train.parquet"], "holds other data"),
        (["empty", "--prompts", "p.csv"], "nothing to write"),
    ],
)
def test_a_refusal_changes_no_file(capsys, flags, message):
    five_fates(RunLog("run", 0))
    RunLog("empty", 0)
    pq.write_table(pa.table({"prompt": ["mine"]}), "train.parquet")
    assert main(["report", *flags]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["empty", "run", "train.parquet"]
    assert pq.read_table("train.parquet").column_names == ["prompt"]


def test_with_skipping_the_records_accuracy_stands_beside_the_steps(report):
    log = RunLog("run", 0)
    log_visits(log, 1, {key(0): 8, key(1): 0})
    assert "record's" not in report("run") + Path("brorl_report.html").read_text().replace("&#39;", "'")
    for step in range(2, 31):
        log_visits(log, step, {key(1): 0}, skipped=1)
    printed = report("run")
    assert "last accuracy record's accuracy last reward\nrun 30 248 3,000 0:00:30 50.00% 0.00% 50.00%" in printed
    assert "29 prompt(s) were skipped" in printed
    assert "30 2 1 0 0 0 1 0.00% 50.00%" in printed
    assert "too little to tell whether it has stalled" in printed
    assert "; The record&#39;s accuracy" in Path("brorl_report.html").read_text()


def stalled(settings, grown=0, **figures):
    """Four problems fail, of which one was once solved, and four are all right."""
    log = RunLog("run", 0, method=settings)
    for step in range(1, 25):
        visits = {key(n): (8, 8 * (n > 3) + (n == step == 1), grown * (n <= 3), 0) for n in range(8)}
        log_visits(log, step, visits, **figures)


ADAPTIVE = {"grow__max_n": 512, "expert__when": "unsolved"}
OWN, TRACES = "brorl.expert.own=true", "brorl.expert.key=target"
WAIT, SKIP = "brorl.expert.when=unsolved", "brorl.revisit.solved=0.5"


@pytest.mark.parametrize(
    ("settings", "cap", "flags"),
    [
        (method("prorl"), None, ["+method=adaptive", OWN, TRACES, WAIT, SKIP]),
        (method("brorl", 512), None, [OWN, TRACES, WAIT, SKIP]),
        (method("rl_plus", expert__key="target"), None, ["+method=adaptive", SKIP]),
        (method(expert__when="unsolved"), None, ["brorl.grow.max_n=512", OWN, TRACES, SKIP]),
        (method(**ADAPTIVE), 64, ["brorl.grow.budget=0.5", OWN, TRACES, SKIP]),
        (method(**ADAPTIVE, expert__own=True), 512, ["brorl.grow.max_n=2048", TRACES, SKIP]),
        (
            method(**ADAPTIVE, expert__key="t", expert__use="prefix", revisit__solved=0.5, revisit__unsolved=0.5),
            64,
            ["brorl.grow.budget=0.5", "brorl.revisit.unsolved=1"],
        ),
        (
            {"grow": 3, "n": "x", "revisit": {"solved": []}, "recipe": 1},
            8,
            ["+method=adaptive", OWN, TRACES, WAIT, SKIP],
        ),
    ],
)
def test_a_stalled_run_is_told_why_and_only_what_is_not_on(report, recipe_with, settings, cap, flags):
    from verl_brorl.config.refusals import check_launch

    stalled(settings, grown=cap - 8 if cap else 0, cap=cap)
    advice = report("run").partition("Progress of run\n")[2]
    assert advice.startswith("It has stalled.")
    assert re.search(r"50% .*all wrong.* 3 of the 8 ", advice)
    assert re.search(r"50% .*all right", advice)
    assert "None of this is sure to help" in advice
    assert re.findall(r"(?:\+method|brorl\.[\w.]+)=[\w.]*\w", advice) == flags
    if isinstance(recipe := settings["recipe"], str):
        has = [OWN] * settings["expert"]["own"]
        for line in advice.splitlines():
            if tried := re.findall(r"brorl\.[\w.]+=[\w.]*\w", line):
                check_launch(recipe_with(recipe, *has, *tried))


@pytest.mark.parametrize("cap", [64, 512])
def test_more_growth_is_not_advised_where_experts_took_its_place(report, cap):
    stalled(method(**ADAPTIVE, expert__key="target"), cap=cap)
    advice = report("run").partition("Progress of run\n")[2]
    assert (SKIP in advice, "brorl.grow" in advice) == (True, False)


@pytest.mark.parametrize(
    ("right", "verdict"),
    [
        (lambda step: step // 6, "It is still improving."),
        (lambda step: 7 - step // 6, "It is getting worse."),
        (lambda step: 1 + 6 * (step % 2), "It shows no clear rise, though noise could hide one."),
    ],
)
def test_only_a_run_that_is_not_improving_gets_advice(report, right, verdict):
    log = RunLog("run", 0, method=method())
    for step in range(1, 41):
        log_visits(log, step, {key(step): right(step)}, token_entropy=1 / step)
    progress = report("run").partition("Progress of run\n")[2]
    assert progress.startswith(verdict)
    assert ("were mixed" in progress) == ("Entropy has fallen" in progress) == ("improving" not in verdict)
    assert ("optim.lr" in progress) == ("worse" in verdict)


def test_a_run_that_never_succeeds_is_told_of_its_reward_and_its_length_limit(report):
    log = RunLog("run", 0, method=method())
    validate(log, 0, [0], sampling={"temperature": 1, "max_tokens": 13})
    log_visits(log, 1, {key(0): 0})
    printed = report("run")
    assert "brorl.rehearse=true" in printed
    assert "Try a larger data.max_response_length" in printed


def test_a_prompts_golds_are_named_apart_and_copies_in_a_step_are_one_visit(report):
    golds = [f"{key(1)}:{key(gold)}" for gold in (2, 4)]
    visits = make_visits([(golds[0], 8, 0, 0, 0), (golds[1], 8, 0, 0, 0), (golds[0], 8, 3, 0, 0)])
    RunLog("run", 0).record_step(1, seconds=1, generated_tokens=1, rollouts=8, accuracy=0, visits=visit_columns(visits))
    append_names(Path("run"), [ProblemName("train", problem, "m", n, "Guess.") for n, problem in enumerate(golds)])
    report("run", "--prompts", "p.csv")
    assert [(each["id"], each["index"], each["status"], each["history"]) for each in written()] == [
        (golds[0], "0", "always solved", "step 1: 3/16"),
        (golds[1], "1", "never solved", "step 1: 0/8"),
    ]
