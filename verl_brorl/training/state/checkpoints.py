"""A launch's use of its folder: where it starts, when it saves, and which checkpoints it keeps."""

import errno
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from verl_brorl.config.nodes import run_on_nodes
from verl_brorl.errors import UsageError
from verl_brorl.files.locking import lock
from verl_brorl.files.records import NAMES_FILE
from verl_brorl.files.writing import sync
from verl_brorl.run_log import FILE_NAME
from verl_brorl.training.state import folders
from verl_brorl.training.state.identity import describe_changes, describe_run
from verl_brorl.training.state.start import OWN_FOLDER, Start, choose_start

logger = logging.getLogger(__name__)

LOCK_FILE = "brorl.lock"
# torch reports a failed write without the system's reason.
_TORCHS_FAILED_WRITES = ("unexpected pos", "failed writing file", "iostream error")
_SIGNS_OF_A_FULL_DISK = (*_TORCHS_FAILED_WRITES, os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_OLD_LIMIT = "remove_previous_ckpt_in_save"


class SaveClock:
    """Says when a run must save, so that a kill costs it no more than `minutes` of work."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes = minutes
        self._saved_at = self._checked_at = time.monotonic()

    def restart(self) -> None:
        """Restarts the time since the last save."""
        self._saved_at = self._checked_at = time.monotonic()

    def is_due(self) -> bool:
        """Returns True if another step as long as the last would pass the save interval. Call it after each step."""
        now, before = time.monotonic(), self._checked_at
        self._checked_at = now
        return self._minutes is not None and (now - self._saved_at) + (now - before) >= 60 * self._minutes


@dataclass
class SealingCallback:
    """Seals a checkpoint before the user's `trainer.checkpoint_callback_class` sees it, which may upload it."""

    user_callback: Any

    def on_save(self, checkpoint_dir: str, global_step: int, **others: Any) -> None:
        """Flushes the run log, writes the checkpoint's manifest and verl's marker, and calls the user's callback."""
        run_folder = Path(checkpoint_dir).parent
        for file in filter(Path.exists, (run_folder / FILE_NAME, run_folder / NAMES_FILE)):
            sync(file)
        folders.seal(Path(checkpoint_dir))
        folders.write_latest_marker(run_folder, global_step)
        self.user_callback.on_save(checkpoint_dir=checkpoint_dir, global_step=global_step, **others)


class Checkpoints:
    start: Start

    def __init__(self, config: DictConfig) -> None:
        self._config = config
        self.launch = uuid.uuid4().hex  # ties this launch's checkpoints to its records in the run log
        self.latest: int | None = None  # the step of the run's newest checkpoint in its own folder
        self._has_trained = False

    @property
    def _folder(self) -> Path:
        """Returns the run's folder."""
        return Path(self._config.trainer.default_local_dir)

    @property
    def parent(self) -> Path | None:
        """Returns the folder of another run if this launch starts from one of its checkpoints, or else None."""
        if self.start.checkpoint is None or self.start.is_in_place:
            return None
        source = self.start.checkpoint.resolve().parent
        is_set_aside = source.name.startswith(folders.SET_ASIDE) and source.parent == self._folder.resolve()
        return None if is_set_aside else source

    def claim_folder(self, unshared_nodes: Sequence[Any] = ()) -> None:
        """Locks the folder, and chooses the checkpoint to start from. `unshared_nodes` have folders of their own."""
        self._unshared_nodes = list(unshared_nodes)
        folders.require_ordinary_files(self._folder)
        if not self._config.trainer.val_only:  # which saves nothing, and may run beside the trainer
            self._lock_file = (self._folder / LOCK_FILE).open("a")
            refusal = f"Another trainer is running in {self._folder}. Stop that one, or {OWN_FOLDER}."
            lock(self._lock_file, "trainer", refusal)
        self._run = describe_run(self._config)
        self.start = choose_start(self._config, self._run, is_shared=not unshared_nodes)

    def require_steps_left(self, last_step: int, steps_per_epoch: int, data_change: str | None) -> None:
        """Raises if the checkpoint is at or past the last step, so that nothing would be trained.

        The very command that has finished gets only a warning, since a script may be repeated.
        """
        trainer, start = self._config.trainer, self.start
        if trainer.val_only or not start.checkpoint or start.step < last_step:
            return
        message = (
            f"No step is left after {start.checkpoint}. To train on, raise trainer.total_training_steps "
            f"({trainer.total_training_steps or 'null'}) or trainer.total_epochs ({trainer.total_epochs}, of "
            f"{steps_per_epoch} steps each), whichever ends the run."
        )
        changed = describe_changes(start.saved, self._run, "models", "identity", "tuning")
        if data_change:
            changed.append(f"the training data has changed: {data_change}")
        if changed:
            raise UsageError(f"{message}\nIt had other settings: {'; '.join(changed)}. For a new run, {OWN_FOLDER}.")
        if not start.is_in_place:
            raise UsageError(f"{message} To validate it, set trainer.val_only=true.")
        logger.warning("%s", message)

    def loading(self) -> AbstractContextManager[None]:
        """Returns a context in which verl's resume settings name the checkpoint that was chosen."""
        mode = "resume_path" if self.start.checkpoint else "disable"
        return _overridden(self._config.trainer, resume_mode=mode, resume_from_path=str(self.start.checkpoint))

    def record_loaded(self) -> None:
        """Records the loaded checkpoint as the run's latest, if it lies in the run's own folder and the run trains."""
        if self.start.is_in_place and not self._config.trainer.val_only:
            self.latest = self.start.step

    def set_aside_superseded(self) -> None:
        """Moves aside the checkpoints that did not lead to these weights, and deletes unfinished ones.

        It acts once, after the launch's first step. The run log leaves out the same steps.
        """
        if self._has_trained:
            return
        self._has_trained = True
        steps = []
        for step in folders.list_steps(self._folder):
            if folders.is_unfinished(checkpoint := folders.step_folder(self._folder, step)):
                self._remove([checkpoint])
            elif self.latest is None or step > self.latest:
                steps.append(step)
        if steps:
            logger.warning(
                "The checkpoints of the steps %s did not lead to these weights. They are now in %s, for you to delete.",
                ", ".join(map(str, steps)),
                folders.set_aside(self._folder, steps),
            )
        folders.write_latest_marker(self._folder, self.latest)

    @contextmanager
    def saving(self, step: int, state: dict[str, Any], is_temporary: bool) -> Iterator[Path]:
        """Writes the plugin's state into the step's folder, yields it for the rest, and deletes expired checkpoints.

        The next checkpoint replaces one that `is_temporary`.
        """
        folder, trainer = folders.step_folder(self._folder, step), self._config.trainer
        if not is_temporary:
            self._remove_expired(room=1)
        if not all(model["digest"] for model in self._run["models"].values()):  # it may have been downloaded since
            self._run["models"] = describe_run(self._config)["models"]
        heading = {"launch": self.launch, "origin": self.start.origin, "is_temporary": is_temporary} | self._run
        # verl would count temporary checkpoints, forget earlier launches, and delete the last before the next is whole.
        no_limits = {key: None for key in trainer if key.endswith("_ckpt_to_keep") or key == _OLD_LIMIT}
        try:
            folders.write_state(folder, heading | state)
            with _overridden(trainer, **no_limits):
                yield folder
        except Exception as error:
            if (folder / folders.MANIFEST_FILE).exists():  # only the user's callback has failed
                self.latest = step
                raise
            if not is_disk_full_error(error):
                raise
            self._remove([folder])
            folders.write_latest_marker(self._folder, self.latest)  # verl may have got as far as its marker
            raise RuntimeError(
                f"{folder} could not be written, because the disk or the quota is full. Without it, "
                f"{shutil.disk_usage(self._folder).free / 1e9:.1f} GB are free. Make room, or lower "
                "trainer.max_actor_ckpt_to_keep."
            ) from error
        self.latest = step
        self._remove_expired(room=0)

    def _remove_expired(self, room: int) -> None:
        """Deletes old temporary checkpoints and those over max_*_ckpt_to_keep, with `room` left for coming ones."""
        trainer = self._config.trainer
        given = {role: 1 if trainer.get(_OLD_LIMIT) else trainer[f"max_{role}_ckpt_to_keep"] for role in folders.ROLES}
        limits = {role: max(1, limit - room) for role, limit in given.items() if limit and limit > 0}
        if self.latest is not None:
            self._remove(folders.find_expired(self._folder, self.latest, limits))

    def _remove(self, paths: list[Path]) -> None:
        """Deletes these checkpoints or roles' folders, also on the nodes that do not share the run's folder."""
        folders.remove(paths)
        if paths and self._unshared_nodes:
            run_on_nodes(self._unshared_nodes, folders.remove, paths)

    def how_to_resume(self) -> str:
        """Returns a sentence on how to resume, or "" if the run has no checkpoint of its own that is known to load."""
        if self.latest is None:
            return ""
        flag = " with trainer.resume_mode=auto" if self._config.trainer.resume_mode == "disable" else ""
        return f"To resume from {folders.step_folder(self._folder, self.latest)}, run the same command{flag}."


@contextmanager
def _overridden(node: DictConfig, **values: Any) -> Iterator[None]:
    """Sets these keys of the config node within the block, and restores them after it."""
    before = {key: node[key] for key in values}
    node.update(values)
    try:
        yield
    finally:
        node.update(before)


def is_disk_full_error(error: Exception) -> bool:
    """Returns True if the error means a full disk or quota. It goes by the text, since Ray wraps a worker's error."""
    return any(sign in str(error) for sign in _SIGNS_OF_A_FULL_DISK)
