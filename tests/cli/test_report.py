import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from support.visits import key, log_visits
from verl_brorl.analysis import write_report
from verl_brorl.cli import main
from verl_brorl.files.transcripts import Example, write_examples
from verl_brorl.run_log import FILE_NAME, Gaps, ProblemCount, RunLog

pytestmark = [pytest.mark.costly, pytest.mark.usefixtures("report")]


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
    # The differences are 1/4, 1/2 and 0. Two of the four flips of their signs are as far from 0.
    assert re.search(r"math pass@1 3 50.0% 75.0% \+25.0 .* 0.500", printed)
    assert "math pass@2 3 66.7% 83.3% +16.7" in printed
    assert re.search(r"Caution: up to 1 problem.*left out", printed)
    assert "math 3 50.00% - 2 66.67% - - -" in printed
    assert "math 4 - 56.25% 4 - 75.00% - -" in printed


def test_runs_with_little_in_common(report, no_plots):
    validate(RunLog("greedy", 0), 0, [0, 1], samples=1)
    validate(RunLog("twin", 0), 0, [0, 1], samples=1)
    validate(RunLog("other", 0), 0, [1], source="code")
    RunLog("empty", 0).record_validation(0, [])
    printed = report("greedy", "twin", "other", "empty")
    assert "One sample a problem gives only pass@1" in printed
    assert re.search(r"math pass@1 2 50.0% 50.0% \+0.0 -\S+ to \+\S+ 1.000", printed)
    assert re.search("left out.*the control's problems: other", printed)
    assert "empty: no validation is logged" in printed
    assert "There is no comparison" in report("greedy", "other")


def test_the_page_is_self_contained_and_names_stay_text(report):
    name = "<script>\"$x^$'\x1b[2J\udcff"
    log = RunLog(name, 0)
    validate(log, 0, [0, 1], source=name)
    validate(log, 1, [2, 1], source=name)
    write_examples(Path(name), [Example.truncated(True, 1, name, f"{name}{'x' * 9000}")])
    assert "\x1b" not in report(name, "--out", "new/page.html", "--pdf", "figures.pdf")

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("new/page.html").read_text(encoding="utf-8"))
    images = [attributes for tag, attributes in tags if tag == "img"]
    shown = name.replace("\udcff", "\\udcff")
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert texts.count(shown) > 3
    assert 3900 < max(len(text) for text in texts if text.startswith(shown)) < 4020
    assert [image["src"].startswith("data:image/svg+xml;base64,PD94") for image in images] == [True] * 4
    assert b"/Count 4" in Path("figures.pdf").read_bytes()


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
    assert "model metric step aime math500 reasoning_gym mean\n=run pass@1 1 25.00% 100.00% 25.00% 50.00%" in printed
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
    printed = report(*["first"] * (not names_its_parent), "small", "large")
    assert "large: continues first from step 2" in printed
    assert re.search("small 1 3,000 50.0% .*\nlarge 1 3,000 25.0% -25.0", printed)


def test_a_run_that_only_continues_another_is_compared_with_its_checkpoint(report, no_plots):
    seeds("parent", 1, 1, 1, [[50]])
    train(log := RunLog("child", 1, parent=Path("parent0").resolve()), 2)
    validate(log, 2, [60], samples=100)
    assert "child is not clearly different from parent0: +10.0" in report("parent0", "child")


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
        ([], "1,600 22.0%", "1,600 35.0%", "thin beats full at equal compute: +13.0 points"),
        (["--cost", "generated"], "200 22.0%", "200 6.0%", "thin loses to full at equal generated tokens: -16.0"),
        (["--cost", "time"], "0:00:10 13.", "0:00:10 90.0%", "thin beats full at equal time: +76."),
    ],
)
def test_the_cost_decides_which_method_is_better(report, methods, flags, full, thin, verdict):
    printed = report(*methods, *flags, details=False)
    assert printed.startswith(verdict)
    assert printed.splitlines()[2].startswith(f"full 3 {full}")
    assert printed.splitlines()[3].startswith(f"thin 3 {thin}")
    assert ("no validation is near that cost" in printed) == ("time" in flags) == ("Caution" in printed)
    page = Path("brorl_report.html").read_text()
    opening = page.partition("<details")[0]
    assert opening.index(verdict) < opening.index("<table") < opening.index("pass@1; Validation&#39;s pass@100")
    assert (opening.count("<table"), opening.count("<img"), "<details open" in page) == (1, 1, False)


def test_the_page_and_the_files_have_welchs_test_over_seeds(report, methods):
    test = stats.ttest_ind([0.3, 0.35, 0.4], [0.2, 0.22, 0.24], equal_var=False)
    low, high = test.confidence_interval()
    printed = report(*methods, "--csv", "a.csv", "--json", "a.json")
    assert f"thin 3 1,600 35.0% +13.0 {100 * low:+.1f} to {100 * high:+.1f} {test.pvalue:.3f}" in printed
    rows = json.loads(Path("a.json").read_text())
    expected = {"method": "thin", "control": "full", "problems": 1, "cost": "compute", "spent": 1600, "run_score": 0.3}
    expected |= {"method_score": 0.35, "difference": 0.13, "low": low, "high": high, "p": test.pvalue}
    assert rows[3]["comparison"] == pytest.approx(expected | {"test_over": "seeds", "verdict": "ahead"})
    assert (rows[3]["model"], rows[3]["step"], rows[3]["mean"], len(rows)) == ("thin0", 5, 0.9, 12)
    assert rows[6]["verdict"] == printed.splitlines()[:1]
    written = list(csv.DictReader(Path("a.csv").read_text().splitlines()))[3]
    old = {"model": "thin0", "step": "5", "k": "1", "math": "0.9", "mean": "0.9"}
    assert written == old | {f"comparison {name}": str(cell) for name, cell in rows[3]["comparison"].items()}


@pytest.mark.parametrize(
    ("tokens", "verdict"),
    [
        (1015, "adaptive loses to grpo at equal compute: -9.2 points"),
        (1300, "There is no verdict on adaptive against grpo"),
        (2500, "There is no verdict on adaptive against grpo at equal compute, as grpo0 has no validation as early"),
    ],
)
def test_a_validation_that_costs_a_little_more_counts_and_one_far_off_allows_no_claim(
    report, no_plots, tokens, verdict
):
    grpo = seeds("grpo", tokens, 0, 1, [[10, 59], [11, 60], [12, 61]])
    assert report(*grpo, *seeds("adaptive", 1000, 0, 1, [[9, 48], [9, 49], [9, 51]])).startswith(verdict)


def test_runs_whose_logs_lack_different_steps_get_no_verdict(report, no_plots):
    validate(log := RunLog("late", 50), 51, [9] * 30, samples=9)
    log.record_step(51, seconds=1, generated_tokens=1, rollouts=1, accuracy=1)
    validate(log := RunLog("whole", 0), 1, [0] * 30, samples=9)
    train(log, 1)
    printed = report("whole", "late")
    assert printed.startswith("There is no verdict")
    assert "Caution: late: 50 step(s)" in printed


def test_seeds_that_overlap_or_are_too_few_name_no_winner(report, no_plots):
    groups = seeds("a", 1, 1, 1, [[10], [30]]) + seeds("b", 1, 1, 1, [[20], [40]]) + seeds("c", 1, 1, 1, [[90]])
    printed = report(*groups)
    assert re.search(r"b is not clearly .* equal compute: \+10\.0 points of pass@1 .*over seeds", printed)
    assert re.search(r"c is not clearly .* equal compute: \+70\.0 points of pass@1 .*over problems", printed)
    assert re.search(r"Caution: a test over problems.*--group.*brorl\.seed", printed)


@pytest.mark.parametrize(
    ("second", "counted", "caution"),
    [({1: 3, 2: 5}, 1, "a1 repeats a0"), ({1: 5, 2: 3}, 2, "drew the same prompts"), ({1: 3, 3: 5}, 2, None)],
)
def test_a_copy_is_no_seed(report, no_plots, second, counted, caution):
    for run, visits, right in ("a0", {2: 5, 1: 3}, 1), ("a1", second, 2):
        log = RunLog(run, 0)
        for step in 1, 2:
            log_visits(log, step, {key(number): count for number, count in visits.items()}, trained_tokens={})
        validate(log, 2, [right])
    printed = report("--group", "a", "a0", "a1", details=False)
    assert f"\na {counted} " in printed
    assert [caution in line for line in printed.splitlines() if "brorl.seed" in line] == [True] * bool(caution)


def test_with_every_fault_two_methods_fit_a_screen_and_no_note_is_said_twice(report, no_plots):
    groups = seeds("a", 3, 1, 1, [[1, 2, 3]] * 2 + [[1, 2, n] for n in range(4, 9)], gaps={"math": Gaps(1, 1, 1)})
    groups += seeds("b", 1, 1, 1, [[n, 9, 9] for n in range(7)], sampling=SAMPLING | {"top_p": 0.5})
    for run in groups[2:9] + groups[11:]:
        log_visits(log := RunLog(run, 3), 4, {key(1): 0}, skipped=1)
        with log.path.open("a") as file:
            file.write("{")
    printed = report(*groups, details=False)
    assert printed.count("Caution") >= 7
    assert sum(len(line) // 120 + 1 for line in printed.splitlines()) <= 30
    notes = re.findall(r'<p(?: class="caution")?>([^<]+)</p>', Path("brorl_report.html").read_text())
    assert len(set(notes)) == len(notes) > 15


def test_groups_of_evaluations_are_pooled_on_the_problems_that_all_have(report, no_plots):
    for name, correct in {"a0": [1, 4], "a1": [3, 4], "b0": [2], "b1": [4, 0]}.items():
        validate(RunLog(name, 0, evaluated="model"), 0, correct)
    printed = report("--group", "a", "a0", "a1", "--group", "b", "b0", "b1")
    assert "math pass@1 1 50.0% 75.0% +25.0" in printed
    assert re.search(r"Caution: up to 1 problem.*left out", printed)


def test_a_log_without_trained_tokens_is_compared_on_generated_ones_and_says_so(report, methods):
    RunLog("thin1", 5).record_step(6, seconds=1, generated_tokens=1, rollouts=1, accuracy=None)
    printed = report(*methods)
    assert "thin loses to full at equal generated tokens" in printed
    assert re.search(r"Caution: .*generated tokens.*compute.*thin1", printed)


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
def test_the_verdict_says_if_the_sampling_differs(no_plots, first, second, described):
    seeds("a", 1, 1, 1, [[1, 2]], sampling=SAMPLING | first)
    seeds("b", 1, 1, 1, [[1, 2]], sampling=SAMPLING | second)
    tables = write_report([], Path("a.html"), csv=Path("a.csv"), groups={"a": [Path("a0")], "b": [Path("b0")]})
    assert (
        (f"; {described} in b0." in " ".join(tables[0].notes))
        == ("sampling differs" in tables[0].title)
        == bool(described)
    )
    assert list(csv.DictReader(Path("a.csv").read_text().splitlines()))[1].get("sampling") == described


@pytest.mark.parametrize(
    ("kind", "words"), [("missing", "missing sample"), ("timeouts", "verifier time-out"), ("errors", "verifier error")]
)
def test_a_score_with_gaps_is_marked_wherever_it_is_shown(no_plots, kind, words):
    seeds("a", 1, 1, 1, [[1, 2]])
    seeds("b", 2, 2, 2, [[77, 77]], gaps={"math": Gaps(**{kind: 3})})
    groups = {"a": [Path("a0")], "b": [Path("b0")]}
    tables = write_report([], Path("a.html"), csv=Path("a.csv"), json=Path("a.json"), groups=groups)
    cells = {cell for table in tables for row in table.rows for cell in row}
    assert {"77.00%*", "77.0%*", "+75.0*", "2.00%"} <= cells
    assert not {"77.00%", "77.0%", "+75.0", "2.00%*"} & cells
    assert "+75.0*" in tables[0].title
    assert [f"3 {words}(s) in math of b0" in " ".join(table.notes) for table in tables].count(True) == 1
    assert [row[f"math {kind}"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == ["0", "3"] * 2
    gaps = {"math": {"missing": 0, "timeouts": 0, "errors": 0} | {kind: 3}}
    assert [row["gaps"] for row in json.loads(Path("a.json").read_text())] == [{}, gaps] * 2


def test_a_source_or_a_validation_that_lost_every_sample_is_shown(report, no_plots):
    validate(RunLog("run", 0), 0, [4], gaps={"aime": Gaps(8)})
    validate(RunLog("refused", 0, evaluated="model"), 0, [], gaps={"math": Gaps(4)})
    printed = report("run")
    assert "run pass@1 0 -* 100.00% 100.00%*" in printed
    assert "aime 0 -* - 1 -* - - -" in printed
    assert "refused pass@1 - -* -*" in report("refused")


def test_the_missing_samples_of_an_earlier_releases_evaluation_follow_from_its_files(report, no_plots):
    validate(RunLog("old", 0, evaluated="model"), 0, [4, 3], samples=4)
    Path("old/settings.json").write_text(json.dumps({"version": 1, "samples": 4} | SAMPLING))
    rates = {"data_source": ["math", "math", "math", "aime"], "samples": [4, 4, 0, 0]}
    pq.write_table(pa.table(rates), "old/pass_rates.parquet")
    printed = report("old", "--json", "a.json")
    assert "old pass@1 - -* 87.50%* 87.50%*" in printed
    assert "4 missing sample(s) in aime of old; 4 missing sample(s) in math of old" in printed
    assert json.loads(Path("a.json").read_text())[0]["sampling"] == [SAMPLING]


def test_a_parents_validation_keeps_its_marks_and_old_logs_admit_what_they_lack(report, no_plots):
    seeds("parent", 1, 1, 1, [[50]], gaps={"math": Gaps(1)})
    log = RunLog("child", 1, parent=Path("parent0").resolve())
    train(log, 2)
    validate(log, 2, [60], samples=100)
    assert "math 1 50.00%* 60.00% " in report("child")
    printed = report("parent0", "child")
    assert re.search(r"sampling.*not logged in child", printed)
    assert re.search(r"child: missing samples.*not logged", printed)


@pytest.mark.parametrize("name", ["run", "adaptive", "record"])
def test_the_log_of_each_release_reports(report, no_plots, name):
    printed = report(str(Path(__file__).parents[1] / "e2e/released" / name), details=False)
    assert re.search(r"\(mean\) pass@1 8 \d+", printed)


def test_an_evaluation_shows_its_own_transcripts(report, no_plots):
    validate(RunLog("eval", 0, evaluated="model"), 0, [0, 4])
    pq.write_table(
        pa.table({"data_source": ["math"] * 2, "index": [0, 1], "prompt": ["Hard?", "Easy?"]}),
        "eval/pass_rates.parquet",
    )
    responses = {"row": [1, 1, 0], "correct": [True, True, False], "response": ["Yes.", "Again.", "No."]}
    pq.write_table(pa.table(responses), "eval/responses.parquet")
    report("eval")
    shown = re.findall(r'<pre>(.*?)</pre><pre class="(\w+)">(.*?)<', Path("brorl_report.html").read_text())
    assert shown == [("Easy?", "right", "Yes."), ("Hard?", "wrong", "No.")]
