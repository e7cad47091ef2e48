"""A run's folder of checkpoints: whose it is, what the plugin adds to each, and how many it keeps.

The plugin's files are written before verl's own, so verl's marker of the latest step vouches for them too.
"""

import errno
import fcntl
import json
import logging
import os
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.checkpoint.checkpoint_manager import get_checkpoint_tracker_filename

from verl_brorl.config.paths import RECIPE_KEY
from verl_brorl.errors import UsageError
from verl_brorl.files import migrations, records

logger = logging.getLogger(__name__)

STATE_VERSION = 1  # a new field does not raise it, since readers pass over those

STATE_FILE = "brorl.json"
ROLES = ("actor", "critic")
_PREFIX = "global_step_"
# torch reports a failed write without the system's reason.
_TORCHS_FAILED_WRITES = ("unexpected pos", "failed writing file", "iostream error")
_SIGNS_OF_A_FULL_DISK = (*_TORCHS_FAILED_WRITES, os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))

LOCK_FILE = "brorl.lock"
_OWN_FOLDER = "give it a folder of its own with trainer.experiment_name or trainer.default_local_dir"


class Checkpoints:
    def __init__(self, config: DictConfig) -> None:
        self._config = config
        self.loaded: Mapping[str, Any] = {}  # the plugin's state in the checkpoint that the run resumed from
        self.resumed_in_place = False  # from a checkpoint in the run's own folder
        self._saved_steps: list[int] = []

    @property
    def _folder(self) -> Path:
        return Path(self._config.trainer.default_local_dir)

    def claim_folder(self) -> None:
        """Keeps this run from training in another's folder, or from going on with another's checkpoint unasked."""
        if not self._config.trainer.val_only:  # which saves nothing, and may run beside the trainer
            self._lock = lock(self._folder)
        require_same_run(self._config)
        if self._config.trainer.resume_mode == "auto":
            mend_marker(self._folder)

    def load(self, step: int) -> tuple[Path, Mapping[str, Any]]:
        """The checkpoint that verl has just loaded, and the plugin's state in it."""
        trainer, folder = self._config.trainer, step_folder(self._folder, step)
        if trainer.resume_mode == "resume_path":
            folder = Path(trainer.resume_from_path).absolute()
        self.loaded = _read_state(folder)
        if self.loaded["version"] > STATE_VERSION:
            raise UsageError(f"{folder} was saved by a newer verl-brorl. Upgrade the package to resume from it.")
        return folder, self.loaded

    def take_over(self, folder: Path, step: int) -> None:
        """Once all of that checkpoint has loaded. Only a resume in place shows that earlier ones are this run's."""
        is_own = folder.resolve() == step_folder(self._folder, step).resolve()
        self.resumed_in_place = is_own and not self._config.trainer.val_only
        self._remove_old(step)

    @contextmanager
    def saving(self, step: int, state: dict[str, Any]) -> Iterator[Path]:
        """Writes the plugin's state into the step's folder. The block writes the rest."""
        folder = step_folder(self._folder, step)
        self._remove_old(step, make_room=True)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            heading = {"version": STATE_VERSION, "identity": identity(self._config)}
            (folder / STATE_FILE).write_text(json.dumps(heading | state))
            with _keeping_two(self._config):
                yield folder
        except Exception as error:
            if not tells_of_a_full_disk(error):
                raise
            if latest_step(self._folder) != step:
                remove_checkpoint(folder)
            raise RuntimeError(
                f"{folder} could not be written, because the disk or the quota is full. Without it, "
                f"{shutil.disk_usage(self._folder).free / 1e9:.1f} GB are free. Make room, or lower "
                "trainer.max_actor_ckpt_to_keep."
            ) from error
        self._saved_steps.append(step)
        self._remove_old(step)

    def _remove_old(self, step: int, make_room: bool = False) -> None:
        """verl counts only the checkpoints that it has saved since the launch."""
        steps = range(step + (not make_room)) if self.resumed_in_place else self._saved_steps
        for role in ROLES:
            if (keep := self._config.trainer[f"max_{role}_ckpt_to_keep"] or 0) > 0:
                remove_old(self._folder, role, max(1, keep - make_room), steps)

    def how_to_resume(self) -> str:
        """Nothing if the folder's latest checkpoint is an earlier run's, or is the one that has just failed to load."""
        step = latest_step(self._folder)
        if not (step and (self.resumed_in_place or step in self._saved_steps)):
            return ""
        flag = "" if self._config.trainer.resume_mode == "auto" else " with trainer.resume_mode=auto"
        return f"To resume from {step_folder(self._folder, step)}, run the same command{flag}."


def _read_state(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / STATE_FILE
    return migrations.checkpoint_state(json.loads(file.read_text()) if file.exists() else {})


@contextmanager
def _keeping_two(config: DictConfig) -> Iterator[None]:
    """Told to keep one, verl deletes the last whole checkpoint before the new one is whole."""
    saves_now = not config.actor_rollout_ref.actor.checkpoint.async_save
    keys = [key for role in ROLES if saves_now and config.trainer[key := f"max_{role}_ckpt_to_keep"] == 1]
    config.trainer.update(dict.fromkeys(keys, 2))
    yield
    config.trainer.update(dict.fromkeys(keys, 1))


def step_folder(run_folder: Path, step: int) -> Path:
    return (run_folder / f"{_PREFIX}{step}").absolute()


def _marker(run_folder: Path) -> Path:
    return Path(get_checkpoint_tracker_filename(str(run_folder)))


def _steps_with(run_folder: Path, part: str) -> list[int]:
    numbers = (path.parent.name.removeprefix(_PREFIX) for path in run_folder.glob(f"{_PREFIX}*/{part}"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def latest_step(run_folder: Path) -> int | None:
    """verl empties its marker before it writes the step, which it does last: the newest folder with data is whole."""
    if not _marker(run_folder).exists():
        return None
    if text := _marker(run_folder).read_text().strip():
        return int(text)
    steps = _steps_with(run_folder, "data.pt")
    return max(steps, key=lambda step: (step_folder(run_folder, step) / "data.pt").stat().st_mtime_ns, default=None)


def mend_marker(run_folder: Path) -> None:
    marker = _marker(run_folder)
    if marker.exists() and not marker.read_text().strip():
        if step := latest_step(run_folder):
            marker.write_text(str(step))
        else:
            marker.unlink()


def remove_old(run_folder: Path, role: str, keep: int, steps: Container[int]) -> None:
    """Of the checkpoints of these `steps`, leaves the role's weights in the last `keep` whole ones."""
    present = [step for step in _steps_with(run_folder, role) if step in steps]
    whole = [step for step in _steps_with(run_folder, "data.pt") if step in present]
    for step in set(present) - {*whole[-keep:], latest_step(run_folder)}:
        shutil.rmtree(step_folder(run_folder, step) / role, ignore_errors=True)
    for step in _steps_with(run_folder, STATE_FILE):
        if step in steps and not any((step_folder(run_folder, step) / each).exists() for each in ROLES):
            remove_checkpoint(step_folder(run_folder, step))


def remove_checkpoint(folder: Path) -> None:
    """Leaves whatever else a user has put there, such as an exported model."""
    for name in (*ROLES, "transfer_queue"):
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in ("data.pt", STATE_FILE, records.TABLE_FILE, records.SUCCESSES_FILE):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def tells_of_a_full_disk(error: Exception) -> bool:
    """By its text, since Ray wraps a worker's error."""
    return any(sign in str(error) for sign in _SIGNS_OF_A_FULL_DISK)


def lock(folder: Path) -> IO[str]:
    """Held while the file is open. The system frees it when the process ends, and no forked process inherits it."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / LOCK_FILE).open("a")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UsageError(f"Another trainer is running in {folder}. Stop that one, or {_OWN_FOLDER}.") from None
        logger.warning("%s cannot be locked (%s), so nothing keeps a second trainer out of it.", folder, error.strerror)
    return file


def identity(config: DictConfig) -> dict[str, Any]:
    """What makes a run another run. Flags alone can turn a recipe into its control, so the method counts too."""
    model = str(config.actor_rollout_ref.model.path)
    folder = os.path.expanduser(model)
    keys = ("algorithm.adv_estimator", "actor_rollout_ref.actor.policy_loss.loss_mode", "brorl.expert.key")
    return {
        "actor_rollout_ref.model.path": os.path.realpath(folder) if os.path.exists(folder) else model,
        "the recipe": OmegaConf.select(config, RECIPE_KEY) or None,
    } | {key: OmegaConf.select(config, key) for key in keys}


def require_same_run(config: DictConfig) -> None:
    folder = Path(config.trainer.default_local_dir)
    if config.trainer.resume_mode != "auto" or not (step := latest_step(folder)):
        return
    checkpoint, now = step_folder(folder, step), identity(config)
    saved = {key: value for key, value in _read_state(checkpoint)["identity"].items() if key in now}
    if changes := [f"{key} was {value} and is now {now[key]}" for key, value in saved.items() if value != now[key]]:
        raise UsageError(
            f"{checkpoint} is another run's checkpoint: {'; '.join(changes)}.\nFor a new run, {_OWN_FOLDER}.\n"
            f"To go on from that checkpoint, add trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}"
        )
