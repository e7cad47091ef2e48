import json
import re
import tracemalloc
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from verl_brorl.cli import main
from verl_brorl.prepare import spool

PUBLIC_DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(rows, *flags, out="out.parquet"):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return main(["prepare", "in.jsonl", "--out", out, *flags])


def problems(path):
    return [row["prompt"][0]["content"].split("\n")[0] for row in pq.read_table(path).to_pylist()]


def test_prints_what_it_kept_and_dropped(capsys):
    rows = [
        {"problem": "a", "answer": "1"},
        {"problem": "b", "answer": "proof", "\x1b[2J": 1},
        {"problem": " a ", "answer": "1", "solution": "\\boxed{1}"},
    ]
    assert prepare(rows, "--drop-duplicates", out="new/out.parquet") == 0
    printed = capsys.readouterr().out
    assert re.search(r"1  .*placeholder.*line 2: proof", printed)
    assert "1  duplicate prompt" in printed
    assert re.search(r"\b1 rows .*new/out\.parquet, 1 .*expert", printed)
    assert "left out: \\x1b[2j" in printed


def test_copies_of_a_problem_stay_on_one_side_of_the_split():
    rows = [{"problem": f"p{number % 20}", "answer": "1"} for number in range(60)]
    assert prepare(rows, "--val-size", "0.25") == 0
    train, validation = problems("out.parquet"), problems("out_val.parquet")
    assert (len(train), len(validation)) == (45, 15)
    assert not set(train) & set(validation)
    for seed, same in ("0", True), ("1", False):
        assert prepare(rows, "--val-size", "5", "--val-out", "v.parquet", "--seed", seed) == 0
        assert (problems("v.parquet") == validation) is same


@pytest.mark.parametrize(
    ("last_row", "flags", "message"),
    [
        ("\x1b[2J", [], "line 4 is not an object"),
        ({"problem": "q", "answer": ["\x1b", ["x"]]}, [], "line 4: a gold must be"),
        ({}, ["--val-size", "1"], "leaves none"),
        ({}, ["--val-size", "1", "--val-out", "out.parquet"], "different files"),
        ({}, ["--seed", "1"], "--val-size"),
        ({}, ["--out", "out.csv"], "ends in .parquet"),
        ({}, ["--gold-column", "nope"], "no column 'nope'"),
    ],
)
def test_a_failure_changes_no_file(capsys, monkeypatch, last_row, flags, message):
    monkeypatch.setattr(spool, "BATCH_ROWS", 1)
    Path("out.parquet").write_text("yesterday's")
    assert prepare([{"problem": "q", "answer": "1"}] * 3 + [last_row], *flags) == 2
    assert message in capsys.readouterr().err
    assert Path("out.parquet").read_text() == "yesterday's"
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.parquet"]


def test_a_failure_on_the_second_file_leaves_no_first():
    Path("taken").write_text("")
    rows = [{"problem": name, "answer": "1"} for name in "ab"]
    assert prepare(rows, "--val-size", "1", "--val-out", "taken/v.parquet") == 2
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "taken"]


@pytest.mark.slow
def test_rows_are_not_held_in_memory(monkeypatch):
    monkeypatch.setattr(spool, "BATCH_CHARS", 100_000)
    assert prepare([{"problem": "warm up the imports", "answer": "1"}]) == 0
    Path("big.csv").write_text("problem,answer\n" + "".join(f"{n}{'x' * 10_000},1\n" for n in range(2000)))
    tracemalloc.start()
    try:
        assert main(["prepare", "big.csv", "--out", "out.parquet"]) == 0
        assert tracemalloc.get_traced_memory()[1] < Path("big.csv").stat().st_size / 5
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public data sets are not beside the repository")
@pytest.mark.parametrize(
    ("name", "rows", "least_traces", "first_gold"),
    [
        ("gsm8k_test.jsonl", 1319, 1319, "18"),
        ("r1_traces_openrouter.json", 5, 5, "0"),
        pytest.param("math500.jsonl", 500, 498, "\\left( 3, \\frac{\\pi}{2} \\right)", marks=pytest.mark.slow),
        pytest.param("deepscaler_sub_verl.parquet", 1208, 0, "\\frac{3}{7}", marks=pytest.mark.slow),
    ],
)
def test_public_data_converts_and_passes_check(name, rows, least_traces, first_gold):
    assert main(["prepare", str(PUBLIC_DATA / name), "--out", "out.parquet"]) == 0
    written = pq.read_table("out.parquet").to_pylist()
    assert (len(written), written[0]["reward_model"]["ground_truth"]) == (rows, first_gold)
    assert sum(row["target"] is not None for row in written) >= least_traces
    assert main(["check", "out.parquet"]) == 0


def test_kept_columns_reach_the_reward_and_verl(capsys):
    row = {"problem": "<image>a", "answer": "1", "Level": 3, "meta": {"tolerance": 0.5}, "images": ["a.png"]}
    rows = [row | {"scenario": "s"}, row | {"Level": None, "meta": {}}]
    flags = [word for name in ("Level", "meta.tolerance", "images", "scenario") for word in ("--keep-column", name)]
    assert prepare(rows, *flags) == 0
    written = pq.read_table("out.parquet").to_pylist()
    assert [(row["images"], row["extra_info"]) for row in written] == [
        (["a.png"], {"Level": 3, "tolerance": 0.5, "scenario": "s", "index": 0, "question": "<image>a"}),
        (["a.png"], {"Level": None, "tolerance": None, "scenario": None, "index": 1, "question": "<image>a"}),
    ]
    for more, message in [
        (["--keep-column", "levle"], "no column 'levle'"),
        (["--ignore-column", "level"], "both"),
        (["--for", "sft"], "--keep-column level"),
    ]:
        assert (prepare(rows, *flags, *more), message in capsys.readouterr().err) == (2, True)
    assert (prepare([row | {"problem": "a"}], *flags), "for each <image>" in capsys.readouterr().err) == (2, True)


def test_supervised_training_gets_no_trace_that_nothing_has_judged(without_sandbox, capsys):
    task = {"text": "Write f.", "test_list": ["assert f() == 1"], "code": "def f():\n    return 2"}
    assert (prepare([task], "--for", "sft"), "--no-verify" in capsys.readouterr().err) == (2, True)
    assert prepare([task], out="rl.parquet") == 0
    assert main(["prepare", "rl.parquet", "--for", "sft", "--out", "out.parquet"]) == 2
    assert not Path("out.parquet").exists()
    assert prepare([task], "--for", "sft", "--no-verify") == 0


def test_the_traces_of_a_file_in_verls_format_are_judged_for_supervised_training():
    row = {"prompt": [{"role": "user", "content": "1+1"}], "reward_model": {"ground_truth": "2"}}
    assert prepare([row | {"target": f"#### {answer}"} for answer in (3, 2)], "--for", "sft") == 0
    assert [row["messages"][-1]["content"] for row in pq.read_table("out.parquet").to_pylist()] == ["#### 2"]
