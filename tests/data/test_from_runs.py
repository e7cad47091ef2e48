"""`prepare` reads a training run as it reads an evaluation."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.visits import log_visits
from verl_brorl.cli import main
from verl_brorl.files.records import SUCCESSES_FILE, save_record
from verl_brorl.record.successes import Success
from verl_brorl.record.table import PromptRecord
from verl_brorl.run_log import RunLog
from verl_brorl.text.identity import problem_id

pytestmark = pytest.mark.costly

A, B, C, D = (problem_id([{"role": "user", "content": text}]) for text in "abcd")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text("".join(json.dumps({"problem": text, "answer": "1"}) + "\n" for text in "abcd"))


def prepare(*flags):
    assert main(["prepare", "in.jsonl", "--out", "out.parquet", *flags]) == 0
    return {row["prompt"][0]["content"][0]: row for row in pq.read_table("out.parquet").to_pylist()}


def save(step, successes, run="run"):
    (folder := Path(run, f"global_step_{step}")).mkdir(parents=True)
    save_record(folder, PromptRecord(), successes)
    Path(run, "latest_checkpointed_iteration.txt").write_text(str(step))


def test_pass_rates_are_those_that_the_report_shows_with_the_parents_visits(capsys, monkeypatch):
    parent = RunLog("parent", 0)
    log_visits(parent, 1, {A: 0, B: 0, C: 8})
    log_visits(parent, 2, {A: 8, D: 8})  # after the fork
    log_visits(RunLog("run", 1, parent=Path("parent").resolve()), 2, {A: 0, B: (8, 0, 48, 1), C: 4})
    assert list(prepare("--pass-rates", "run", "--max-pass-rate", "0")) == ["a"]
    printed = capsys.readouterr().out
    assert "2  the pass rate is above 0" in printed
    assert "1  training has not met the prompt" in printed
    monkeypatch.setattr("verl_brorl.analysis.plots.as_svg", lambda panels, methods: b"")
    assert main(["report", "run", "--prompts", "p.csv"]) == 0
    rates = [row["pass_rate"] for row in csv.DictReader(Path("p.csv").read_text().splitlines())]
    assert list(map(float, rates)) == [0, 1 / 64, 0.75]
    for text, rate in zip("abc", rates, strict=True):
        assert list(prepare("--pass-rates", "run", "--min-pass-rate", rate, "--max-pass-rate", rate)) == [text]
    shutil.rmtree("parent")
    assert list(prepare("--pass-rates", "run", "--min-pass-rate", "0.5", "--max-pass-rate", "0.5")) == ["c"]
    assert "Warning: 1 step(s) are left out of the pass rates" in capsys.readouterr().out


def test_traces_are_the_successes_of_the_latest_checkpoint_or_of_the_named_one(capsys):
    def traces(folder):
        return {
            text: row["target"][0]["content"] for text, row in prepare("--traces-from", folder).items() if row["target"]
        }

    save(1, {A: Success("early")})
    save(2, {A: Success("late"), B: Success(None, np.array([1], np.int32)), C: Success("hm</think>1")})
    Path("run/global_step_3").mkdir()  # is being written
    assert traces("run") == {"a": "late", "c": "<think>\nhm</think>1"}
    printed = capsys.readouterr().out
    assert "2  rows for which the run has kept no success" in printed
    assert "Warning: 1 kept successes cannot be traces" in printed
    assert traces("run/global_step_1") == {"a": "early"}


def test_with_a_model_a_success_brings_its_log_probabilities_if_its_tokens_fit(tiny_model):
    from transformers import AutoTokenizer

    ids = np.array(AutoTokenizer.from_pretrained(tiny_model).encode("ok<|end|>"), np.int32)
    log_probs = np.array([-0.5, -1, -2], np.float32)
    save(1, {A: Success("ok", ids, log_probs), B: Success("no", ids, log_probs), C: Success("evaluated")})
    assert "target_log_probs" not in prepare("--traces-from", "run")["a"]
    rows = prepare("--traces-from", "run", "--model", tiny_model).values()
    assert [row["target_log_probs"] for row in rows] == [[[-0.5, -1, -2]], None, None, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pass-rates", "old", "--max-pass-rate", "0"], "Earlier releases logged none"),
        (["--pass-rates", "new", "--max-pass-rate", "0"], "has not logged a step yet"),
        (["--pass-rates", "run/global_step_1", "--max-pass-rate", "0"], "Give the run's folder"),
        (["--pass-rates", "absent", "--max-pass-rate", "0"], "nor the trainer.default_local_dir of a run"),
        (["--traces-from", "old"], "an earlier release saved it"),
        (["--traces-from", "old/global_step_1"], "an earlier release saved it"),
        (["--traces-from", "new"], "no checkpoint yet"),
        (["--traces-from", "run"], "global_step_3, is gone"),
        (["--traces-from", "run/global_step_2"], "is damaged"),
        (["--traces-from", "run/global_step_1", "--model", "absent"], "has kept none"),
    ],
)
def test_what_cannot_apply_is_refused(capsys, flags, message):
    RunLog("new", 0)
    RunLog("old", 0).record_step(1, seconds=1, generated_tokens=1, rollouts=1, accuracy=0)
    for run, step in ("old", 1), ("run", 1), ("run", 2), ("run", 3):
        save(step, {A: Success("text")}, run)
    Path("old/global_step_1", SUCCESSES_FILE).unlink()
    Path("run/global_step_2", SUCCESSES_FILE).write_text("half a file")
    shutil.rmtree("run/global_step_3")
    assert main(["prepare", "in.jsonl", "--out", "out.parquet", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out.parquet").exists()
