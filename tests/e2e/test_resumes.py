"""Resumes through main_ppo: with other settings and data, after a kill or a full disk, and from each release."""

import math
import os
import re
import shutil
from pathlib import Path

import pytest

from support import adaptive, tiny
from support.oracle import PLAIN_SGD, Method
from verl_brorl.cli import main
from verl_brorl.files.records import load_record
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.e2e

RELEASED = Path(__file__).parent / "released"


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("global_step_*"))


@pytest.fixture(scope="module")
def resumed(launch, tmp_path_factory):
    """A run at N = 4 is killed in the validation after its second checkpoint, and goes on at N = 16 on other data."""
    folder = tmp_path_factory.mktemp("resumed")
    flags = ("trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1", "trainer.test_freq=2")
    stuck = tiny.save_rows(folder / "stuck.parquet", [tiny.problem(920)])  # the faulty server never answers it
    first = (f"data.val_files={stuck}", "actor_rollout_ref.rollout.name=faulty", "actor_rollout_ref.rollout.n=4")
    requests = folder / "server.jsonl"
    launch(folder, "brorl", *flags, *first, kill_when=lambda _: requests.exists() and "920+1" in requests.read_text())
    assert sorted(read_history(folder).steps) == [1]

    rows = [tiny.problem(number) for number in range(500, 506)]
    for row in rows[2:]:
        row["reward_model"]["ground_truth"] = "never"
    data = f"data.train_files={tiny.save_rows(folder / 'other.parquet', rows)}"
    return launch(folder, "brorl", *flags, data, "actor_rollout_ref.rollout.n=16", "trainer.total_training_steps=4")


def test_a_larger_n_gets_its_own_rate(resumed):
    old, new = re.search(
        r"N was 4 and is now 16\. The learning rate was (\S+) and is now (\S+)\.", resumed.log
    ).groups()
    assert float(new) / float(old) == pytest.approx(math.sqrt(16 / 4), rel=1e-3)
    assert [resumed.metrics[step]["actor/lr"] for step in (3, 4)] == pytest.approx([float(new)] * 2, rel=1e-3)


def test_changed_data_starts_a_new_pass(resumed):
    assert "it had 400 prompts, and now has 6. A new pass" in resumed.log


def test_a_batch_of_repeats_is_warned_of(resumed):
    assert {row["input"] for row in resumed.rows(3)} == {"500+1?", "501+1?"}
    assert resumed.metrics[3]["brorl/sampling/distinct_prompts"] == 2
    assert "4 groups come from only 2 different prompts" in resumed.log


def test_the_limit_on_checkpoints_spans_the_resume(resumed):
    assert checkpoints(resumed.folder) == ["global_step_4"]


def test_the_run_log_regains_the_step_and_the_validation_that_the_kill_cost(resumed):
    history = read_history(resumed.folder)
    assert (sorted(history.steps), sorted(history.validations)) == ([1, 2, 3, 4], [2, 4])
    assert 4 * 4 <= history.steps[2].rollouts < history.steps[2].generated_tokens
    assert history.steps[2].trained_tokens["update"] > 4 * 4 * len("1+1?")
    assert history.steps[2].token_entropy > 0 < history.steps[2].groups["mixed"]


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_alone(launch, tmp_path):
    file = tmp_path / "global_step_2/actor/optim_world_size_1_rank_0.pt"
    file.parent.mkdir(parents=True)
    os.symlink("/dev/full", file)
    flags = ("trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1")
    error = launch(tmp_path, "grpo", *flags, fails=True).log.rpartition("RuntimeError: ")[2]
    assert "global_step_2 could not be written, because the disk or the quota is full" in error
    assert f"To resume from {tmp_path}/global_step_1" in error
    assert checkpoints(tmp_path) == ["global_step_1"]
    assert sorted(launch(tmp_path, "grpo", *flags).metrics) == [2]


@pytest.mark.slow
def test_an_adaptive_run_of_the_second_release_resumes_and_reports_whole(launch, tmp_path):
    """Its log ends with a `val_only` launch on the first checkpoint. released/README.md says how it was made."""
    shutil.copytree(RELEASED / "adaptive", tmp_path, dirs_exist_ok=True)
    history = read_history(tmp_path)
    assert (list(history.steps), {count.samples for count in history.validations[1]}) == ([1, 2], {2, 4})
    method, actor = adaptive.METHOD, "actor_rollout_ref.actor"
    flags = (*PLAIN_SGD, *adaptive.FLAGS, f"{actor}.optim.lr={method.rate}", f"{actor}.ppo_mini_batch_size=4")
    data = adaptive.save_steps(tmp_path / "train.parquet", *[adaptive.MIXED] * 3)
    run = launch(tmp_path, "adaptive", *flags, data, "trainer.total_training_steps=3")
    assert (list(run.metrics), run.metrics[3]["brorl/grow/retried"]) == ([3], 0)
    assert run.metrics[3]["brorl/prompts/visited"] == 8  # it had no record
    assert method.error(run, 3, mini_batches=2, n=adaptive.N) < 1e-4
    assert list(read_history(tmp_path).steps) == [1, 2, 3]
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report.html")]) == 0


@pytest.mark.slow
def test_a_run_of_the_third_release_resumes_with_its_record(launch, tmp_path):
    """released/README.md says how it was made."""
    shutil.copytree(RELEASED / "record", tmp_path, dirs_exist_ok=True)
    method, actor = adaptive.METHOD, "actor_rollout_ref.actor"
    flags = (*PLAIN_SGD, *adaptive.FLAGS, f"{actor}.optim.lr={method.rate}", f"{actor}.ppo_mini_batch_size=4")
    flags += (adaptive.save_steps(tmp_path / "train.parquet", adaptive.MIXED), "trainer.test_freq=1")
    run = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=3")
    assert method.error(run, 3, mini_batches=2, n=adaptive.N) < 1e-4
    assert load_record(tmp_path / "global_step_3").rows["visits"].tolist() == [3] * 8
    history = read_history(tmp_path)
    assert (list(history.steps), list(history.validations)) == ([1, 2, 3], [1, 2, 3])
    assert len({frozenset(count.problem for count in counts) for counts in history.validations.values()}) == 1
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report.html")]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "step"), [("run", "rl_plus", 3), ("adaptive", "adaptive", 2), ("record", "adaptive", 2)]
)
def test_each_releases_run_goes_on_in_another_folder(launch, tmp_path, name, recipe, step):
    old = shutil.copytree(RELEASED / name, tmp_path / "old")
    flags = (RELEASED / "flags.txt").read_text().split() if name == "run" else adaptive.FLAGS
    resume = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={old}/global_step_{step}")
    run = launch(tmp_path / "new", recipe, *PLAIN_SGD, *flags, *resume, f"trainer.total_training_steps={step + 1}")
    history = read_history(run.folder)
    assert (list(history.steps), history.parent) == ([step + 1], str(old))
    assert main(["report", str(old), str(run.folder), "--out", str(tmp_path / "report.html")]) == 0


def test_a_run_of_the_first_release_resumes_and_reports(launch, tmp_path, capsys):
    """released/README.md says how it was made."""
    shutil.copytree(RELEASED / "run", tmp_path, dirs_exist_ok=True)
    flags = (RELEASED / "flags.txt").read_text().split()
    method = Method(kl=0.5, rate=1.0)
    flags += [f"actor_rollout_ref.actor.optim.lr={method.rate}", "trainer.total_training_steps=4"]
    run = launch(tmp_path, "rl_plus", *PLAIN_SGD, *flags)
    assert "N was not recorded and is now 8. The learning rate was 2 and is now 1." in run.log
    assert run.metrics[4]["brorl/reference_step"] == 2
    assert method.error(run, 4, reference_step=2) < 1e-4
    assert all(method.error(run, 4, reference_step=wrong) > 1e-3 for wrong in (0, 3))
    # The groups that were waiting in the checkpoint's queue are trained on, with their experts.
    stored = b"".join(file.read_bytes() for file in RELEASED.glob("run/*/transfer_queue/**/*") if file.is_file())
    assert any(row["is_expert"] and row["uid"].encode() in stored for row in run.rows(4))

    history = read_history(tmp_path)
    assert (sorted(history.steps), sorted(history.validations)) == ([1, 2, 3, 4], [0, 3, 4])
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report.html")]) == 0
    assert "repeated" in capsys.readouterr().out
