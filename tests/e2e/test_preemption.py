"""What a cluster does to a run: signals, requeues of an unchanged command, and disks that lose or move things."""

import shutil
import signal

import pytest

from support import tiny
from support.oracle import PLAIN_SGD, Method
from support.signals import signal_when
from verl_brorl.files.records import load_record, read_names
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.e2e

REQUEUE = 75
ENDLESS = "trainer.total_training_steps=99"
FAULTY = "actor_rollout_ref.rollout.name=faulty"


def checkpoints(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("global_step_*"))


def is_stuck(run):
    """The faulty server never answers this prompt."""
    return (requests := run.folder / "server.jsonl").exists() and "920+1" in requests.read_text()


def test_sigterm_while_sampling_saves_the_step_before_and_the_requeue_goes_on(launch, inputs, tmp_path):
    rows = [tiny.problem(number) for number in (*range(8), *range(918, 922))]
    flags = (f"data.train_files={tiny.save_rows(tmp_path / 'train.parquet', rows)}", "data.shuffle=false")
    flags += (
        "trainer.total_training_steps=3",
        *PLAIN_SGD,
        "trainer.save_freq=-1",
    )
    flags += ("actor_rollout_ref.actor.ppo_mini_batch_size=4",)
    first = launch(tmp_path, "rl_plus", *flags, FAULTY, fails=True, watch=signal_when(is_stuck, signal.SIGTERM))
    assert (first.status, checkpoints(tmp_path)) == (REQUEUE, [2])
    assert f"SIGTERM has stopped the run. To resume from {tmp_path}/global_step_2" in first.log

    scratch = shutil.copytree(inputs / "model", tmp_path / "scratch")
    keeping = shutil.copytree(tmp_path / "global_step_2", tmp_path / "kept")
    second = launch(tmp_path, "rl_plus", *flags, f"actor_rollout_ref.model.path={scratch}")
    assert {row["input"] for row in second.rows(3)} == {f"{number}+1?" for number in range(918, 922)}
    assert (list(read_history(tmp_path).steps), checkpoints(tmp_path)) == ([1, 2, 3], [3])
    keeping.rename(tmp_path / "global_step_2")
    assert Method().error(second, 3) < 1e-4


@pytest.mark.slow
def test_sigterm_in_a_validation_saves_its_step_and_the_requeue_validates_it(launch, tmp_path):
    flags = (f"data.val_files={tiny.save_rows(tmp_path / 'val.parquet', [tiny.problem(920)])}", "trainer.test_freq=1")
    first = launch(tmp_path, "grpo", *flags, FAULTY, fails=True, watch=signal_when(is_stuck, signal.SIGTERM))
    assert (first.status, checkpoints(tmp_path)) == (REQUEUE, [1])
    launch(tmp_path, "grpo", *flags)
    history = read_history(tmp_path)
    assert (list(history.steps), list(history.validations)) == ([1, 2], [1, 2])


@pytest.mark.slow
def test_sigterm_to_all_processes_ends_the_run_with_the_status_to_requeue_on(launch, tmp_path):
    watch = signal_when(lambda run: 2 in run.metrics, signal.SIGTERM, whole_group=True)
    assert launch(tmp_path, "grpo", ENDLESS, fails=True, watch=watch).status == REQUEUE


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_sigusr1_to_all_processes_saves_an_async_run_whose_resume_logs_each_group_once(launch, tmp_path, mode):
    """The signal comes while a reward hangs in the validation after step 2."""
    flags = (f"brorl.mode={mode}", "actor_rollout_ref.actor.ppo_mini_batch_size=4")
    if mode == "separate_async":
        flags += ("actor_rollout_ref.rollout.nnodes=1", "trainer.v1.separate_async.parameter_sync_step=1")
    hanging = tiny.save_rows(tmp_path / "val.parquet", [tiny.problem(999, extra_info={"index": 0, "fault": "hang"})])
    slow = (f"data.val_files={hanging}", "actor_rollout_ref.rollout.val_kwargs.n=16", "trainer.test_freq=2")
    watch = signal_when(lambda run: (run.folder / "victim_0").exists(), signal.SIGUSR1, whole_group=True)
    first = launch(
        tmp_path, "grpo", *flags, *slow, "brorl.rollout.reward_timeout_s=4", ENDLESS, fails=True, watch=watch
    )
    assert (first.status, checkpoints(tmp_path)) == (REQUEUE, [2])
    run = launch(tmp_path, "grpo", *flags, "trainer.total_training_steps=4")
    trained = {row["input"].removesuffix("?") for step in range(1, 5) for row in run.rows(step)}
    record, steps = load_record(tmp_path / "global_step_4").rows, read_history(tmp_path).steps.values()
    assert len(trained) == 4 * 4
    assert trained <= {name.text for name in read_names(tmp_path)}
    assert set(record["visits"]) == {1}
    assert sum(step.rollouts for step in steps) == record["samples"].sum() >= 4 * 4 * 8


@pytest.mark.slow
def test_a_signal_while_the_models_load_ends_the_launch(launch, tmp_path):
    watch = signal_when(lambda run: (run.folder / "server.jsonl").exists(), signal.SIGTERM)
    run = launch(tmp_path, "grpo", "actor_rollout_ref.rollout.name=loading", fails=True, watch=watch)
    assert (run.status, checkpoints(tmp_path), run.metrics) == (REQUEUE, [], {})
    assert "nothing to save" in run.log.splitlines()[-1]


@pytest.mark.slow
def test_the_clock_saves_a_run_that_is_killed_and_all_saving_can_be_off(launch, tmp_path):
    first = launch(tmp_path, "grpo", ENDLESS, "brorl.save_every_min=1e-6", kill_when=lambda run: 3 in run.metrics)
    assert "every 1e-06 minutes" in first.log
    saved, last = checkpoints(tmp_path), max(first.metrics)
    assert len(saved) <= 2
    second = launch(tmp_path, "grpo", "brorl.save_every_min=null", f"trainer.total_training_steps={saved[-1] + 1}")
    assert min(second.metrics) > last
    assert checkpoints(tmp_path) == [min(second.metrics) - 1]


@pytest.mark.slow
def test_lost_checkpoints_a_rewind_and_its_requeue_leave_the_log_true_to_the_weights(launch, tmp_path):
    flags = ("trainer.save_freq=1", "trainer.total_training_steps=4")
    launch(tmp_path, "grpo", *flags)
    shutil.rmtree(tmp_path / "global_step_4")
    (tmp_path / "global_step_3/brorl.json").write_text('{"version": 1, "iden')
    second = launch(tmp_path, "grpo", *flags)
    assert list(second.metrics) == [3, 4]
    assert "global_step_3: brorl.json cannot be read" in second.log

    for other in ("data.seed=7", "actor_rollout_ref.actor.optim.lr=1e-3"):
        refused = launch(tmp_path, "grpo", *flags, other, fails=True).log
        assert (f"{other.partition('=')[0]} was" in refused, "Loading weights" in refused) == (True, False)

    rewind = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/global_step_1")
    third = launch(tmp_path, "grpo", *flags, *rewind, "trainer.total_training_steps=2").metrics
    assert (checkpoints(tmp_path), checkpoints(tmp_path / "superseded_2")) == ([1, 2], [2, 3, 4])
    fourth = launch(tmp_path, "grpo", *flags, *rewind, "trainer.total_training_steps=3").metrics
    assert (list(third), list(fourth)) == ([2], [3])
    seconds = {step: figures.seconds for step, figures in read_history(tmp_path).steps.items() if step > 1}
    assert seconds == {step: metrics["timing_s/step"] for step, metrics in (third | fourth).items()}
