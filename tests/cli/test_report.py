import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from verl_brorl.analysis import write_report
from verl_brorl.cli import main
from verl_brorl.run_log import FILE_NAME, Gaps, ProblemCount, RunLog

pytestmark = pytest.mark.costly


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    """Runs the command, and returns what it printed with single spaces between the columns."""

    def run(*arguments):
        assert main(["report", *arguments]) == 0
        return re.sub(" +", " ", capsys.readouterr().out)

    return run


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("verl_brorl.analysis.plots._svg", lambda axes: b"")


def validate(log, step, correct, samples=4, source="math", **known):
    counts = [ProblemCount(source, str(i), samples, right) for i, right in enumerate(correct)]
    log.record_validation(step, counts, **known)


def train(log, *steps):
    for step in steps:
        log.record_step(step, seconds=1830, generated_tokens=1000, rollouts=8, accuracy=step / 10)


def test_a_resumed_and_unfinished_run(report, no_plots):
    log = RunLog("run", 0)
    validate(log, 0, [0, 0, 1, 4])
    train(log, 1, 2, 3)
    validate(log, 3, [4, 4, 4, 4])
    log = RunLog("run", 1)
    train(log, 2)
    validate(log, 2, [2, 1, 0, 4])
    with log.path.open("a") as file:
        file.write('{"version":1,"ki')

    printed = report(f"run/{FILE_NAME}")
    assert "run 2 16 2,000 1:01:00 10.00% 20.00%" in printed
    assert "math 4 31.25% 43.75% 4 50.00% 75.00% 2 1" in printed
    assert "run: resumed from step 1" in printed
    assert "3 record(s) left out" in printed
    assert "1 unreadable line(s)" in printed


def test_two_runs_are_compared_on_shared_problems_at_a_shared_k(report, no_plots):
    validate(RunLog("a/run", 0), 0, [0, 1, 2], samples=2)
    validate(RunLog("b/run", 5), 5, [1, 4, 4, 0], samples=4)
    printed = report("a/run", "b/run")
    assert "B = b/run (step 5) against A = a/run (step 0)" in printed
    # The differences are 1/4, 1/2 and 0, so t = sqrt(3), and with two degrees of freedom p = 1 - sqrt(3/5).
    assert "math pass@1 3 50.00% 75.00% +25.00 -37.10 to +87.10 1.73 0.23 0.11" in printed
    assert "math pass@2 3 66.67% 83.33% +16.67" in printed
    assert "math: 1 problem(s) left out" in printed
    assert "2 to 4 samples a problem" in printed
    assert "b/run: 5 step(s) are not in the log" in printed
    assert "math 3 50.00% - 2 66.67% - - -" in printed
    assert "math 4 - 56.25% 4 - 75.00% - -" in printed


def test_runs_with_little_in_common(report, no_plots):
    validate(RunLog("greedy", 0), 0, [0, 1], samples=1)
    validate(RunLog("twin", 0), 0, [0, 1], samples=1)
    validate(RunLog("other", 0), 0, [1], source="code")
    RunLog("empty", 0).record_validation(0, [])
    printed = report("greedy", "twin", "other", "empty")
    assert "One sample a problem gives only pass@1" in printed
    assert "math pass@1 2 50.00% 50.00% +0.00 - - - -" in printed
    assert "code: left out, as the runs share none of its problems" in printed
    assert "empty: no validation is logged" in printed
    assert "No comparison" in printed


def test_the_page_is_self_contained_and_names_stay_text(report):
    name = "<script>\"$x^$'\x1b[2J\udcff"
    log = RunLog(name, 0)
    validate(log, 0, [0, 1], source=name)
    validate(log, 1, [2, 1], source=name)
    assert "\x1b" not in report(name, "--out", "new/page.html")

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("new/page.html").read_text(encoding="utf-8"))
    images = [attributes for tag, attributes in tags if tag == "img"]
    shown = name.replace("\udcff", "\\udcff")
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert shown in texts
    assert images[0]["alt"] == f"{shown}: pass@k"
    assert [image["src"].startswith("data:image/svg+xml;base64,PD94") for image in images] == [True] * 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent"], "no run log at absent"),
        (["run", f"./run/{FILE_NAME}"], "given twice"),
        (["run"] * 21, "1 to 20 runs"),
        ([], "1 to 20 runs"),
        (["--group", "run"], "a name and then its runs"),
        (["--group", "a", "run", "--group", "a", "other"], "the same name"),
        (["--group", "a", "run", "--group", "b", "run"], "given twice"),
        (["run", "--group", "run", "other"], "both a group and a run"),
        (["run", "--out", f"run/{FILE_NAME}"], "ends in .html"),
    ],
)
def test_a_refusal_changes_no_file(capsys, arguments, message):
    log = RunLog("run", 0)
    Path("brorl_report.html").write_text("earlier")
    before = log.path.read_bytes()
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (log.path.read_bytes(), Path("brorl_report.html").read_text()) == (before, "earlier")


def test_a_full_disk_keeps_the_earlier_page(tmp_path, monkeypatch):
    def write_half(path, content):
        path.write_text("half")
        raise OSError("No space left on device")

    RunLog("run", 0)
    Path("brorl_report.html").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert main(["report", "run"]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["brorl_report.html", "run"]
    assert Path("brorl_report.html").read_text() == "earlier"


def test_the_mean_weighs_benchmarks_equally_in_the_table_and_the_files(report, no_plots):
    log = RunLog("=run", 0)
    train(log, 1)
    validate(log, 1, [4] * 9, source="math500")
    validate(log, 1, [1], source="aime")  # a second validation of other data
    for task, right in ("gcd", 0), ("lcm", 2):
        validate(log, 1, [right], source=f"reasoning_gym/{task}")
    printed = report("=run", "--csv", "a.csv", "--json", "a.json")
    assert "model step aime math500 reasoning_gym mean\n=run 1 25.00% 100.00% 25.00% 50.00%" in printed
    assert "left out" not in printed
    assert Path("a.csv").read_text().splitlines()[:2] == [
        "model,step,k,aime,math500,reasoning_gym,mean",
        "'=run,1,1,0.25,1.0,0.25,0.5",
    ]
    assert [(row["k"], row["mean"]) for row in json.loads(Path("a.json").read_text())] == [(1, 0.5), (4, 2.5 / 3)]


def test_validating_a_checkpoint_on_other_data_keeps_the_after_scores(report, no_plots):
    log = RunLog("run", 0)
    validate(log, 0, [0, 0])
    train(log, 1)
    validate(log, 1, [2, 4])
    validate(RunLog("run", 1), 1, [1], source="aime")
    printed = report("run")
    assert "math 2 0.00% 75.00%" in printed
    assert "aime 1 - 25.00%" in printed


@pytest.mark.parametrize("names_its_parent", [True, False])
def test_continued_runs_are_compared_at_equal_cost_with_their_parents_included(report, no_plots, names_its_parent):
    train(RunLog("first", 0), 1, 2, 3)
    for name, tokens in ("small", 500), ("large", 1000):
        log = RunLog(name, 2, parent=Path("first").resolve() if names_its_parent else None)
        for step in 3, 4:
            log.record_step(step, seconds=1, generated_tokens=tokens, rollouts=8, accuracy=0.5)
            validate(log, step, [step - 3, step - 1])
    printed = report("small", "large", *["first"] * (not names_its_parent))
    assert "large: continues first from step 2" in printed
    assert "small 4 3,000 50.00% 50.00%\nlarge 3 3,000 25.00% 25.00%" in printed
    assert "B = large (step 3) against A = small (step 4), at equal cost" in printed


SAMPLING = {"temperature": 0.6, "top_p": 1.0, "top_k": -1, "max_tokens": 100}


def seeds(method, generated, trained, seconds, scores, **known):
    """Each seed has its count of right answers in 100 after each step."""
    for seed, counts in enumerate(scores):
        log = RunLog(f"{method}{seed}", 0)
        passes = dict.fromkeys(["old_log_probs", "reference", "update"], trained)
        for step, right in enumerate(counts, 1):
            log.record_step(
                step, seconds=seconds, generated_tokens=generated, rollouts=8, accuracy=0.5, trained_tokens=passes
            )
            validate(log, step, [right], samples=100, **{"sampling": SAMPLING, "gaps": {}} | known)
    return ["--group", method, *(f"{method}{seed}" for seed in range(len(scores)))]


@pytest.fixture
def methods(no_plots):
    """A step of `thin` generates twice as much as one of `full`, for half the compute and a quarter of the time."""
    full = seeds("full", 100, 140, 8, [[10, 20], [11, 22], [12, 24]])
    return full + seeds("thin", 200, 40, 2, [[5, 15, 25, 30, 90], [6, 16, 26, 35, 90], [7, 17, 27, 40, 90]])


@pytest.mark.parametrize(
    ("flags", "full", "thin", "verdict"),
    [
        ([], "1,600 22.00% +/- 2.00", "1,600 35.00% +/- 5.00", "thin beats full at equal compute: +13.00 points"),
        (["--cost", "generated"], "200 22.00%", "200 6.00%", "thin loses to full at equal generated tokens: -16.00"),
        (["--cost", "time"], "0:00:08 11.00%", "0:00:10 90.00%", "thin beats full at equal time: +79.00"),
    ],
)
def test_the_cost_decides_which_method_is_better(report, methods, flags, full, thin, verdict):
    printed = report(*methods, *flags)
    assert printed.splitlines()[1].startswith(verdict)
    assert f"full pass@1 3 {full}" in printed.splitlines()[3]
    assert f"thin pass@1 3 {thin}" in printed.splitlines()[4]
    assert ("under 90% of that cost" in printed) == ("time" in flags)
    assert not re.search(r"\d\*|%\*|settings differ|not logged", printed)
    page = Path("brorl_report.html").read_text()
    assert page.index(verdict) < page.index("<table") < page.index("<img") < page.index("Benchmarks")


def test_the_test_over_seeds_is_welchs(report, methods):
    test = stats.ttest_ind([30, 35, 40], [20, 22, 24], equal_var=False)
    low, high = test.confidence_interval()
    cells = f"{low:+.2f} to {high:+.2f} {test.statistic:.2f} {test.pvalue:.2g} {test.pvalue / 2:.2g}"
    assert f"math pass@1 22.00% 35.00% +13.00 {cells}" in report(*methods)


def test_seeds_that_overlap_or_are_too_few_name_no_winner(report, no_plots):
    groups = seeds("a", 1, 1, 1, [[10], [30]]) + seeds("b", 1, 1, 1, [[20], [40]]) + seeds("c", 1, 1, 1, [[90]])
    printed = report(*groups)
    assert "b is not clearly different from a at equal compute: +10.00 points" in printed
    assert "c against a, at equal compute: +70.00 points of mean pass@1. A test needs two seeds" in printed


def test_groups_of_evaluations_are_pooled_on_the_problems_that_all_have(report, no_plots):
    for name, correct in {"a0": [1, 4], "a1": [3, 4], "b0": [2], "b1": [4, 0]}.items():
        validate(RunLog(name, 0, evaluated="model"), 0, correct)
    printed = report("--group", "a", "a0", "a1", "--group", "b", "b0", "b1")
    assert "math pass@1 50.00% 75.00% +25.00" in printed
    assert "up to 1 problem(s) of a run are left out" in printed


def test_a_log_without_trained_tokens_is_compared_on_generated_ones_and_says_so(report, methods):
    RunLog("thin1", 5).record_step(6, seconds=1, generated_tokens=1, rollouts=1, accuracy=None)
    printed = report(*methods)
    assert "thin loses to full at equal generated tokens" in printed
    assert "the cost is generated tokens, not compute, as steps of thin1 have no trained tokens" in printed
    assert "Against compute" not in Path("brorl_report.html").read_text()


@pytest.mark.parametrize(
    ("first", "second", "described"),
    [
        ({}, {"temperature": 0}, "greedy, up to 100 tokens"),
        ({}, {"top_p": 0.7}, "temperature 0.6, top_p 0.7, up to 100 tokens"),
        ({}, {"top_k": 20}, "temperature 0.6, top_k 20, up to 100 tokens"),
        ({}, {"max_tokens": 50}, "temperature 0.6, up to 50 tokens"),
        ({}, {"top_k": 0}, None),
        ({"temperature": 0}, {"temperature": 0.0, "top_p": 0.7}, None),
    ],
)
def test_every_comparison_says_if_the_sampling_differs(no_plots, first, second, described):
    seeds("a", 1, 1, 1, [[1, 2]], sampling=SAMPLING | first)
    seeds("b", 2, 2, 2, [[1, 2]], sampling=SAMPLING | second)
    tables = write_report([], Path("a.html"), csv=Path("a.csv"), groups={"a": [Path("a0")], "b": [Path("b0")]})
    compared = [table for table in tables if not table.title.startswith(("Training", "Validation", "Progress"))]
    assert len(compared) == 9
    assert {f"; {described} in b0." in " ".join(table.notes) for table in compared} == {bool(described)}
    assert ("settings differ" in tables[0].findings[0]) == bool(described)
    assert list(csv.DictReader(Path("a.csv").read_text().splitlines()))[1].get("sampling") == described


@pytest.mark.parametrize(
    ("kind", "words"), [("missing", "missing sample"), ("timeouts", "verifier time-out"), ("errors", "verifier error")]
)
def test_a_score_with_gaps_is_marked_wherever_it_is_shown(no_plots, kind, words):
    seeds("a", 1, 1, 1, [[1, 2]])
    seeds("b", 2, 2, 2, [[77, 77]], gaps={"math": Gaps(**{kind: 3})})
    groups = {"a": [Path("a0")], "b": [Path("b0")]}
    tables = write_report([], Path("a.html"), csv=Path("a.csv"), json=Path("a.json"), groups=groups)
    showing = [table for table in tables if any("77.00" in cell for row in table.rows for cell in row)]
    cells = {cell for table in tables for row in table.rows for cell in row}
    assert len(showing) == 9
    assert {"77.00%*", "+75.00*", "2.00%"} <= cells
    assert not {"77.00%", "+75.00", "2.00%*"} & cells
    assert all(f"is marked * for 3 {words}(s) in math" in " ".join(table.notes) for table in showing)
    assert [row[f"math {kind}"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == ["0", "3"] * 2
    gaps = {"math": {"missing": 0, "timeouts": 0, "errors": 0} | {kind: 3}}
    assert [row["gaps"] for row in json.loads(Path("a.json").read_text())] == [{}, gaps] * 2


def test_a_source_or_a_validation_that_lost_every_sample_is_shown(report, no_plots):
    validate(RunLog("run", 0), 0, [4], gaps={"aime": Gaps(8)})
    validate(RunLog("refused", 0, evaluated="model"), 0, [], gaps={"math": Gaps(4)})
    printed = report("run")
    assert "run 0 -* 100.00% 100.00%*" in printed
    assert "aime 0 -* - 1 -* - - -" in printed
    assert "refused - -* -*" in report("refused")


def test_the_missing_samples_of_an_earlier_releases_evaluation_follow_from_its_files(report, no_plots):
    validate(RunLog("old", 0, evaluated="model"), 0, [4, 3], samples=4)
    Path("old/settings.json").write_text(json.dumps({"version": 1, "samples": 4} | SAMPLING))
    rates = {"data_source": ["math", "math", "math", "aime"], "samples": [4, 4, 0, 0]}
    pq.write_table(pa.table(rates), "old/pass_rates.parquet")
    printed = report("old", "--json", "a.json")
    assert "old - -* 87.50%* 87.50%*" in printed
    assert "4 missing sample(s) in aime; 4 missing sample(s) in math" in printed
    assert json.loads(Path("a.json").read_text())[0]["sampling"] == [SAMPLING]


def test_a_parents_validation_keeps_its_marks_and_old_logs_admit_what_they_lack(report, no_plots):
    seeds("parent", 1, 1, 1, [[50]], gaps={"math": Gaps(1)})
    log = RunLog("child", 1, parent=Path("parent0").resolve())
    train(log, 2)
    validate(log, 2, [60], samples=100)
    assert "math 1 50.00%* 60.00% " in report("child")
    printed = report("parent0", "child")
    assert "The sampling settings of child are not logged" in printed
    assert "the verifier's faults are not logged in child" in printed
