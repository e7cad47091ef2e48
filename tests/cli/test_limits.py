"""Past a limit, a command refuses with the place and the cause, and leaves the folder as it was."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_brorl.cli import main
from verl_brorl.run_log import ProblemCount, RunLog
from verl_brorl.text.cells import MAX_NESTING

ROW = {"prompt": [{"role": "user", "content": "1+1"}], "data_source": "sums", "reward_model": {"ground_truth": "2"}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refusal(capsys):
    def refusal(*arguments):
        before = set(Path().rglob("*"))
        assert main(arguments) == 2
        assert set(Path().rglob("*")) == before
        return capsys.readouterr().err

    return refusal


def lists(depth):
    return "[" * depth + '"a"' + "]" * depth


def objects(depth):
    return '{"a":' * depth + "1" + "}" * depth


def save(name, column, value):
    """A sound row, and then one with `value`, which is JSON."""
    rows = [json.dumps(ROW), json.dumps(ROW | {column: "@"}).replace('"@"', value)]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_struct_array(pa.array(map(json.loads, rows))), name)
    else:
        Path(name).write_text("\n".join(rows) if name.endswith(".jsonl") else f"[{','.join(rows)}]")
    return name


@pytest.mark.parametrize("nested", [lists, objects])
@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.parquet"])
def test_nesting_is_kept_up_to_the_limit_and_refused_past_it(refusal, name, nested):
    deepest = nested(MAX_NESTING - 1)  # the row is a level too
    assert main(["prepare", save(name, "other", deepest), "--out", "kept.parquet"]) == 0
    assert pq.read_table("kept.parquet")["other"][1].as_py() == json.loads(deepest)
    for depth in [MAX_NESTING] if name == "in.parquet" else [MAX_NESTING, 600, 20_000]:
        save(name, "other", nested(depth))
        for command in (["prepare", name, "--out", "out.parquet"], ["check", name]):
            assert "2 nests lists and objects more than 32 levels deep" in refusal(*command)


@pytest.mark.parametrize(
    ("name", "column", "value", "message"),
    [
        ("in.jsonl", "target", json.dumps(f'["a", {lists(600)}]'), "line 2: a cell nests"),
        ("in.jsonl", "target", json.dumps(f'["a", {lists(20_000)}]'), "line 2: a cell nests"),
        ("in.jsonl", "target", '[{"content": [{"text": Infinity}]}]', "line 2: an expert message's text must be"),
        ("in.jsonl", "target", '[{"content": "", "reasoning_content": [1]}]', "reasoning_content must be text"),
        ("in.json", "other", "9" * 5000, "invalid in row 2"),
    ],
    ids=lambda text: text[:12],
)
def test_prepare_refuses_a_value_that_it_cannot_hold(refusal, name, column, value, message):
    assert message in refusal("prepare", save(name, column, value), "--out", "out.parquet")


@pytest.mark.parametrize("value", ["Infinity", "1e99999999999999999999"])
@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_prepare_copies_an_infinite_number(name, value):
    assert main(["prepare", save(name, "other", value), "--out", "out.parquet"]) == 0
    assert pq.read_table("out.parquet")["other"].to_pylist() == [None, float("inf")]


def test_a_date_that_python_cannot_hold_is_refused(refusal):
    pq.write_table(pa.Table.from_pylist([ROW]).append_column("day", pa.array([2**30], pa.date32())), "in.parquet")
    assert "a value that Python cannot read" in refusal("check", "in.parquet")


def test_report_takes_figures_at_its_limits(capsys):
    log = RunLog("run", 0)
    for step in (0, 10**9):
        log.record_validation(step, [ProblemCount("sums", str(n), 10**6, n * 1000) for n in range(1000)])
        log.record_step(step, seconds=10**9, generated_tokens=10**15, rollouts=10**12, accuracy=1)
    assert main(["report", "run", "--details"]) == 0
    assert "sums 1,000 49.95% 49.95% 1,000,000 99.90% 99.90% 0 0" in " ".join(capsys.readouterr().out.split())


def test_simulate_refuses_sizes_that_are_too_much_together(refusal):
    assert "must be at most 100,000,000,000" in refusal("simulate", "--vocabulary", "10000000", "--steps", "1000000")


def test_an_output_that_cannot_be_written_is_refused_before_the_work(refusal):
    Path("file").touch()
    assert "file is not a folder" in refusal("simulate", "--steps", "100000", "--out", "file/new/plot.png")
