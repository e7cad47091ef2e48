"""Where a launch starts and what it keeps, in folders that the plugin writes around stand-ins for verl's files."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import tiny
from verl_brorl.errors import UsageError
from verl_brorl.files import records
from verl_brorl.record.table import PromptRecord, make_visits
from verl_brorl.training.state import checkpoints, folders
from verl_brorl.training.state.checkpoints import Checkpoints, SaveClock, SealingCallback

pytestmark = pytest.mark.costly

MODEL, ACTOR = "actor_rollout_ref.model.path", "actor_rollout_ref.actor"
MARKER, WEIGHTS = "latest_checkpointed_iteration.txt", "actor/model_world_size_1_rank_0.pt"
OPTIONS = "reward.custom_reward_function.reward_kwargs"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two of one architecture, under one name."""
    return [tiny.save_model(tmp_path_factory.mktemp("models") / "model", seed=seed) for seed in (0, 1)]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def launch(recipe_with, run, models):
    def launch(*flags):
        launched = Checkpoints(
            recipe_with("rl_plus", f"trainer.default_local_dir={run}", f"{MODEL}={models[0]}", *flags)
        )
        launched.claim_folder()
        launched.record_loaded()
        return launched

    return launch


def save(launched, *steps, is_temporary=False, roles=("actor",), killed=False, callback=lambda **_: None):
    record = PromptRecord()
    record.add(1, make_visits((f"{number:x}", 4, 1, 0, 0) for number in range(1, 500)))
    for step in steps:
        launched.set_aside_superseded()
        with launched.saving(step, {"record": {"started_from": None}}, is_temporary) as folder:
            records.save_record(folder, record, {})
            for role in roles:
                (folder / role).mkdir()
                for part in ("model", "optim"):
                    torch.save(torch.rand(9000), folder / role / f"{part}_world_size_1_rank_0.pt")
            torch.save({}, folder / "data.pt")
            if killed:
                raise KeyboardInterrupt
            SealingCallback(SimpleNamespace(on_save=callback)).on_save(checkpoint_dir=str(folder), global_step=step)


def as_released(run):
    """Earlier releases wrote no manifest, and knew a model by its path."""
    for file in run.glob("*/brorl.json"):
        state = json.loads(file.read_text())
        identity = {MODEL: state["models"][MODEL]["path"]}
        file.write_text(json.dumps({"version": 1, "record": state["record"], "identity": identity}))
        file.with_name("brorl_manifest.json").unlink()


def from_path(checkpoint):
    return "trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"


def cut_short(file):
    file.write_bytes(file.read_bytes()[:40])


def zero_the_tail(file):
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))


DAMAGES = {
    "deleted": shutil.rmtree,
    "no actor": lambda folder: shutil.rmtree(folder / "actor"),
    "short state": lambda folder: cut_short(folder / "brorl.json"),
    "short successes": lambda folder: cut_short(folder / "brorl_successes.parquet"),
    "short loader": lambda folder: cut_short(folder / "data.pt"),
    "zeroed record": lambda folder: zero_the_tail(folder / "brorl_record.npy"),
    "zeroed weights": lambda folder: zero_the_tail(folder / WEIGHTS),
    "no record": lambda folder: (folder / "brorl_record.npy").unlink(),
}


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_resume_falls_back_aloud_to_the_checkpoint_before(launch, run, caplog, damage, is_released):
    save(launch(), 2, 4, 10)
    if is_released:
        as_released(run)
    DAMAGES[damage](run / "global_step_10")
    assert launch().start.step == 4
    assert f"cannot resume from {run}/global_step_10" in caplog.text
    with pytest.raises(UsageError, match=r"resume_from_path=.* cannot be loaded"):
        launch(*from_path(run / "global_step_10"))


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(("marker", "step"), [(None, 10), ("", 10), ("\0\0", 10), ("4\n", 4)])
def test_the_newest_checkpoint_needs_no_marker_but_an_edited_one_counts(launch, run, marker, step, is_released):
    save(launch(), 2, 4, 10)
    if is_released:
        as_released(run)
    (run / MARKER).unlink() if marker is None else (run / MARKER).write_text(marker)
    assert launch().start.step == step


def test_an_only_checkpoint_that_is_damaged_is_not_trained_over(launch, run):
    save(launch(), 2)
    cut_short(run / "global_step_2/brorl.json")
    with pytest.raises(UsageError, match=r"global_step_2.*brorl\.json(.|\n)*Restore"):
        launch()
    for file in run.glob("global_step_2/brorl*"):
        file.unlink()
    assert launch().start.step == 2


@pytest.mark.parametrize("before", [(), (2,)])
def test_a_save_that_was_killed_is_passed_over_and_removed(launch, run, before):
    save(first := launch("trainer.max_actor_ckpt_to_keep=1"), *before)
    with pytest.raises(KeyboardInterrupt):
        save(first, 4, killed=True)
    (run / MARKER).write_text("4")  # verl writes it before the seal
    second = launch()
    assert second.start.step == max(before, default=0)
    save(second, 3)
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == [f"global_step_{n}" for n in (*before, 3)]


def test_files_that_the_launch_does_not_load_may_be_deleted(launch, run):
    save(launch(), 2, 4)
    (run / "global_step_4/actor/optim_world_size_1_rank_0.pt").unlink()
    assert (launch().start.step, launch(f"{ACTOR}.checkpoint.load_contents=[model]").start.step) == (2, 4)
    with pytest.raises(UsageError, match=r"load_contents.*save_contents"):
        launch(f"{ACTOR}.checkpoint.save_contents=[hf_model]")


def test_the_users_callback_gets_a_checkpoint_that_resumes_elsewhere(launch, run, tmp_path):
    save(
        launch(), 2, callback=lambda checkpoint_dir, **_: shutil.copytree(checkpoint_dir, tmp_path / "b/global_step_2")
    )
    assert launch(f"trainer.default_local_dir={tmp_path}/b").start.step == 2


@pytest.mark.parametrize("keep", ["trainer.max_actor_ckpt_to_keep=2", "+trainer.remove_previous_ckpt_in_save=true"])
def test_only_the_latest_checkpoint_of_the_clock_stays_and_it_displaces_no_other(launch, run, keep):
    kept = [4, 6] if keep.endswith("2") else [6]
    save(launch(keep), 2, 4)
    save(launch(keep), 5, is_temporary=True)
    save(launch(keep), 6)
    assert folders.list_steps(run) == kept
    save(launch(keep), 7, is_temporary=True)
    save(launch(keep), 8, 9, is_temporary=True)
    assert folders.list_steps(run) == [*kept, 9]


def test_a_critic_and_the_users_own_files_stay(launch, run):
    save(launched := launch("trainer.max_actor_ckpt_to_keep=1"), 1)
    (run / "global_step_1/exported").mkdir()
    save(launched, 2, 3, roles=folders.ROLES)
    assert [path.name for path in (run / "global_step_1").iterdir()] == ["exported"]
    assert [(run / "global_step_2" / role).exists() for role in folders.ROLES] == [False, True]


@pytest.mark.parametrize("rewinds", [True, False])
def test_checkpoints_that_a_launch_leaves_behind_are_set_aside_once_it_trains(launch, run, rewinds):
    save(launch(), 2, 4, 6)
    weights = (run / "global_step_4" / WEIGHTS).read_bytes()
    flags = from_path(run / "global_step_2") if rewinds else ("trainer.resume_mode=disable",)
    launch(*flags)
    assert launch().start.step == 6
    launch(*flags).set_aside_superseded()
    assert launch().start.step == (2 if rewinds else 0)
    save(launch(*flags), 4)
    assert folders.list_steps(run / "superseded_1") == ([4, 6] if rewinds else [2, 4, 6])
    assert (run / "superseded_1/global_step_4" / WEIGHTS).read_bytes() == weights
    assert launch(*from_path(run / "superseded_1/global_step_6")).parent is None


@pytest.mark.parametrize("place", ["own", "other", "copied"])
def test_a_requeue_of_a_command_with_a_resume_path_goes_on_from_its_newest(launch, run, tmp_path, place):
    source = run if place == "own" else tmp_path / "first"
    save(launch(f"trainer.default_local_dir={source}"), 2, 4)
    flags = ("trainer.max_actor_ckpt_to_keep=1", *from_path(source / "global_step_2"))
    save(first := launch(*flags), 3, 5)
    assert (first.start.step, first.parent) == (2, None if place == "own" else source)
    if place == "copied":
        flags += from_path(shutil.copytree(source, tmp_path / "scratch") / "global_step_2")
    for step in (5, 6):
        requeued = launch(*flags)
        assert (requeued.start.step, requeued.parent) == (step, None)
        save(requeued, step + 1)
    with pytest.raises(UsageError, match=r"optim\.lr was(.|\n)*resume_from_path=.*global_step_7"):
        launch(*flags, f"{ACTOR}.optim.lr=1e-3")
    if place != "own":
        assert launch(*flags, "trainer.val_only=true").start.step == 2


@pytest.mark.parametrize(
    "flag",
    [
        *("brorl.expert.key=null", "brorl.expert.gamma=1", "brorl.grow.budget=2", "brorl.right_at=0.5"),
        *("algorithm.adv_estimator=grpo", "algorithm.filter_groups.enable=true", f"{ACTOR}.clip_ratio_high=0.3"),
        *("data.seed=2", "actor_rollout_ref.rollout.seed=2", "actor_rollout_ref.rollout.temperature=0.7"),
        *("reward.custom_reward_function.path=null", "reward.reward_manager.name=dapo", f"+{OPTIONS}.style=strict"),
        f"{MODEL}=Qwen/Qwen3-4B",
    ],
)
def test_an_automatic_resume_of_another_experiment_stops(launch, run, flag):
    save(launch(), 2)
    with pytest.raises(UsageError, match=flag.lstrip("+").partition("=")[0].removesuffix(".style") + " was"):
        launch(flag)
    assert launch(flag, *from_path(run / "global_step_2")).start.step == 2


def test_what_the_manual_allows_resumes_but_does_not_pass_for_finished(launch):
    save(launch(), 2)
    pacing = ("trainer.total_epochs=99", "brorl.rollout.max_in_flight=9", f"{ACTOR}.ppo_max_token_len_per_gpu=9999")
    launch(*pacing).require_steps_left(2, 1, None)
    with pytest.raises(UsageError, match=r"trainer\.total_epochs(.|\n)*it had 4 prompts"):
        launch().require_steps_left(2, 1, "it had 4 prompts")
    for flag in (
        "actor_rollout_ref.rollout.n=64",
        f"{ACTOR}.optim.lr=1e-3",
        f"{ACTOR}.kl_loss_coef=1",
        "brorl.expert.own=true",
    ):
        (launched := launch(flag)).require_steps_left(3, 1, None)
        with pytest.raises(UsageError, match=f"trainer.total_epochs(.|\n)*{flag.partition('=')[0]} was"):
            launched.require_steps_left(2, 1, None)


def test_a_reward_is_known_by_its_code_and_a_judges_address_and_secret_are_not_kept(launch, run, tmp_path):
    def reward(name, code, job):
        (file := tmp_path / name).write_text(code)
        options = (f"api_key=secret{job}", f"judge=http://node{job}:8000", "rubric=private", f"max_workers={job}")
        return f"reward.custom_reward_function.path={file}", *(f"+{OPTIONS}.{option}" for option in options)

    save(launch(*reward("first.py", "def compute_score(): return 1", 1)), 2)
    assert launch(*reward("copy.py", "def compute_score():\n    return 1  # always", 2)).start.step == 2
    with pytest.raises(UsageError, match=r"custom_reward_function\.path was"):
        launch(*reward("first.py", "def compute_score(): return 0", 1))
    assert not any(word in (run / "global_step_2/brorl.json").read_text() for word in ("secret", "node1", "private"))


@pytest.mark.parametrize("is_released", [False, True])
def test_a_model_is_known_by_its_weights(launch, run, models, tmp_path, is_released):
    first = shutil.copytree(models[0], tmp_path / "job1/model")
    save(launch(f"{MODEL}={first}"), 2)
    if is_released:
        as_released(run)
    assert launch(f"{MODEL}={shutil.copytree(first, tmp_path / 'renamed')}").start.step == 2
    with pytest.raises(UsageError, match=f"{MODEL} was"):
        launch(f"{MODEL}={models[1]}")
    shutil.rmtree(first)
    assert launch().start.step == 2
    if not is_released:
        with pytest.raises(UsageError, match=f"{MODEL} was"):
            launch(f"{MODEL}={shutil.copytree(models[1], first)}")


def test_a_model_in_the_hubs_cache_is_the_same_as_its_copy_in_shards(launch, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--tiny"
    tiny.make_model().save_pretrained(snapshot := repository / "snapshots" / ("a" * 40), max_shard_size="30KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    save(launch(f"{MODEL}=someone/tiny"), 2)
    assert launch(f"{MODEL}={shutil.copytree(snapshot, tmp_path / 'copy')}").start.step == 2
    max(snapshot.glob("*.safetensors")).unlink()  # as on a node that has yet to download it
    assert launch(f"{MODEL}=someone/tiny").start.step == 2


@pytest.mark.parametrize("refused", ["rename", "replace", "append"])
def test_a_mount_that_cannot_append_or_rename_is_refused_at_the_launch(launch, monkeypatch, refused):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if refused == "append":
        plain = Path.open
        monkeypatch.setattr(
            Path, "open", lambda path, mode="r", **kw: (unsupported if "a" in mode else plain)(path, mode)
        )
    else:
        monkeypatch.setattr(Path, refused, unsupported)
    with pytest.raises(UsageError, match=r"trainer\.default_local_dir=.*Function not implemented"):
        launch()


def test_every_file_of_a_checkpoint_is_synced_before_its_manifest_appears(launch, run, monkeypatch):
    launched, synced = launch(), set()

    def fsync(descriptor):
        if not (run / "global_step_2/brorl_manifest.json").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    save(launched, 2)
    assert {path.stat().st_ino for path in (run / "global_step_2").rglob("*")} <= synced


@pytest.mark.parametrize(("minutes", "saved"), [(30, [4, 8, 12]), (5, list(range(1, 13))), (None, [])])
def test_the_clock_saves_before_a_step_would_pass_the_interval(monkeypatch, minutes, saved):
    now = [0]
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: now[0]))
    clock, due = SaveClock(minutes), []
    for step in range(1, 13):
        now[0] += 7 * 60
        if clock.is_due():
            due.append(step)
            clock.restart()
    assert due == saved


@pytest.mark.parametrize("size", [1, 10**6])
def test_torchs_errors_on_a_full_disk_are_recognised(size):
    with pytest.raises(RuntimeError) as error:
        torch.save(torch.zeros(size), "/dev/full")
    assert checkpoints.is_disk_full_error(error.value)
    assert not checkpoints.is_disk_full_error(PermissionError(13, "Permission denied"))
