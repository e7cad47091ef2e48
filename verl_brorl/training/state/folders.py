"""The checkpoints in a run's folder: which are intact, and how they are sealed, set aside and removed.

verl writes a checkpoint in place. Ours count as complete only once they are sealed with a manifest of their files.
"""

import itertools
import json
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from verl.utils.checkpoint.checkpoint_manager import get_checkpoint_tracker_filename

from verl_brorl.errors import UsageError
from verl_brorl.files import migrations, records
from verl_brorl.files.digests import sampled_digest
from verl_brorl.files.writing import append_lines, sync, write_atomically

STATE_VERSION = 1  # a new field does not raise it, since readers pass over those
STATE_FILE, MANIFEST_FILE, LOADER_FILE = "brorl.json", "brorl_manifest.json", "data.pt"
ROLES = ("actor", "critic")
SET_ASIDE = "superseded_"
UNFINISHED = "its save did not finish"

_PREFIX = "global_step_"
_PLUGIN_FILES = (STATE_FILE, records.TABLE_FILE, records.SUCCESSES_FILE)
_VERLS_FOLDERS = (*ROLES, "transfer_queue", "transfer_queue.tmp")
_BLOCKS_PER_SHARD = 8


def require_ordinary_files(run_folder: Path) -> None:
    """Raises unless files can be created, appended to and renamed in the folder, which a mounted bucket may refuse."""
    try:
        run_folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=run_folder, prefix=".") as name:
            write_atomically(file := Path(name, "before", "file"), b"first\n")
            append_lines(file, b"second\n")
            write_atomically(file, file.read_bytes())
            file.parent.rename(Path(name, "after"))
    except OSError as error:
        raise UsageError(
            f"A run must create, append to and rename files in trainer.default_local_dir={run_folder}, and cannot: "
            f"{error.strerror}. Set it to a folder on a disk or a shared file system, and not on a mounted bucket."
        ) from error


def step_folder(run_folder: Path, step: int) -> Path:
    """Returns the absolute path of a step's checkpoint."""
    return (run_folder / f"{_PREFIX}{step}").absolute()


def parse_step(checkpoint: Path) -> int | None:
    """Returns the step in a checkpoint's name, as verl reads it, or None if it has none."""
    number = checkpoint.name.rpartition(_PREFIX)[2]
    return int(number) if _PREFIX in checkpoint.name and number.isdecimal() else None


def list_steps(run_folder: Path) -> list[int]:
    """Returns the steps whose folders hold any file, in order."""
    folders = {step: path for path in run_folder.glob(f"{_PREFIX}*") if (step := parse_step(path)) is not None}
    return sorted(step for step, path in folders.items() if any(map(Path.is_file, path.rglob("*"))))


def read_latest_marker(run_folder: Path) -> int | None:
    """Returns the step in verl's latest_checkpointed_iteration.txt, or None if that cannot be read."""
    with suppress(FileNotFoundError, ValueError):
        return int(_marker_path(run_folder).read_text())
    return None


def write_latest_marker(run_folder: Path, step: int | None) -> None:
    """Writes the step into verl's latest_checkpointed_iteration.txt, or deletes that file for None."""
    if step is None:
        _marker_path(run_folder).unlink(missing_ok=True)
    else:
        write_atomically(_marker_path(run_folder), str(step).encode())
    sync(run_folder)


def _marker_path(run_folder: Path) -> Path:
    """Returns the path of verl's file that names the latest checkpoint."""
    return Path(get_checkpoint_tracker_filename(str(run_folder)))


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    """Writes the plugin's state into the checkpoint's brorl.json."""
    write_atomically(checkpoint / STATE_FILE, json.dumps({"version": STATE_VERSION} | state).encode())


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Returns the plugin's state from the checkpoint, in today's format. It refuses that of a newer release."""
    file = checkpoint / STATE_FILE
    stored = json.loads(file.read_text()) if file.exists() else {}
    if stored.get("version", 1) > STATE_VERSION:
        raise UsageError(f"{checkpoint} was saved by a newer verl-brorl. Upgrade the package to resume from it.")
    return migrations.checkpoint_state(stored)


def seal(checkpoint: Path) -> None:
    """Flushes the checkpoint to disk, and then writes the manifest of file digests that marks it as complete."""
    paths = [checkpoint / name for name in (*_PLUGIN_FILES, LOADER_FILE)]
    paths += [path for name in _VERLS_FOLDERS for path in (checkpoint / name).rglob("*")]
    files = [path for path in paths if path.is_file()]
    for path in {*files, *(file.parent for file in files)}:
        sync(path)
    digests = {str(file.relative_to(checkpoint)): _digest(file) for file in files}
    write_atomically(checkpoint / MANIFEST_FILE, json.dumps(digests).encode())
    sync(checkpoint)


def _digest(file: Path) -> str:
    """Returns a digest of sampled blocks of a checkpoint's file, with fewer blocks for verl's large files."""
    return sampled_digest([file]) if file.name in _PLUGIN_FILES else sampled_digest([file], _BLOCKS_PER_SHARD)


def find_damage(checkpoint: Path, optional: tuple[str, ...] = (), assume_finished: bool = False) -> str | None:
    """Returns why the checkpoint cannot be loaded, or None if it is intact.

    Files whose paths start with one of `optional` may be missing. With `assume_finished`, verl's marker or the user
    vouches that the save finished.
    """
    if not (checkpoint / "actor").is_dir() and "actor" not in optional:
        return "it holds no actor"
    part = STATE_FILE
    try:
        state, part = read_state(checkpoint), MANIFEST_FILE
        if (checkpoint / MANIFEST_FILE).exists():
            return next(_differences_from_manifest(checkpoint, optional), None)
        if state["launch"] or not (assume_finished or (checkpoint / LOADER_FILE).is_file()):
            return UNFINISHED
        # Stock verl and earlier releases wrote no manifest, so only the files' own formats can tell.
        for file in filter(Path.is_file, [checkpoint / LOADER_FILE, *checkpoint.glob("*/*.pt")]):
            if not zipfile.is_zipfile(file):
                return f"{file.relative_to(checkpoint)} is cut short"
        if state["record"]:
            part = "its record"
            records.load_record(checkpoint)
            next(records.read_successes(checkpoint), None)
    except UsageError:
        raise
    except (FileNotFoundError, ValueError, EOFError) as error:
        return f"{part} cannot be read ({error})"
    return None


def _differences_from_manifest(checkpoint: Path, optional: tuple[str, ...]) -> Iterator[str]:
    """Yields a phrase for each file of the manifest that has changed, or is missing and not optional."""
    for name, digest in json.loads((checkpoint / MANIFEST_FILE).read_text()).items():
        if not (checkpoint / name).exists():
            if not name.startswith(optional):
                yield f"{name} is missing"
        elif not name.startswith("actor/huggingface/") and _digest(checkpoint / name) != digest:  # which users edit
            yield f"{name} has changed since it was saved"


def is_unfinished(checkpoint: Path) -> bool:
    """Returns True if the plugin began to save this checkpoint and never wrote its manifest."""
    return not (checkpoint / MANIFEST_FILE).exists() and bool(_state_if_readable(checkpoint).get("launch"))


def _state_if_readable(checkpoint: Path) -> dict[str, Any]:
    """Returns the plugin's state from the checkpoint, or an empty dict if it cannot be read."""
    with suppress(OSError, ValueError):
        return read_state(checkpoint)
    return {}


def set_aside(run_folder: Path, steps: Iterable[int]) -> Path:
    """Moves these steps' checkpoints into a new folder superseded_N, and returns it."""
    target = next(path for number in itertools.count(1) if not (path := run_folder / f"{SET_ASIDE}{number}").exists())
    target.mkdir()
    for step in sorted(steps):  # the newest last, so that a kill halfway leaves the old run as it was
        (checkpoint := step_folder(run_folder, step)).rename(target / checkpoint.name)
    return target


def find_expired(run_folder: Path, latest: int, limits: dict[str, int]) -> list[Path]:
    """Returns the checkpoints, and the actor or critic folders in others, that may be deleted.

    Those are the temporary ones before the `latest`, and of the rest all but each role's last `limits[role]`.
    """
    checkpoints = [step_folder(run_folder, step) for step in list_steps(run_folder) if step <= latest]
    permanent = [checkpoint for checkpoint in checkpoints if not _state_if_readable(checkpoint).get("is_temporary")]
    role_folders = set()
    for role, limit in limits.items():
        saved = [
            checkpoint
            for checkpoint in permanent
            if (checkpoint / role).exists() and (checkpoint / LOADER_FILE).exists()
        ]
        role_folders |= {checkpoint / role for checkpoint in saved[:-limit]}
    emptied = [
        checkpoint
        for checkpoint in {part.parent for part in role_folders}
        if all(checkpoint / role in role_folders or not (checkpoint / role).exists() for role in ROLES)
    ]
    temporary = set(checkpoints[:-1]) - set(permanent)
    return sorted(temporary | set(emptied) | role_folders)


def remove(paths: Iterable[Path]) -> None:
    """Removes checkpoints or roles' folders, and leaves whatever else a user has put there, such as an export."""
    for path in paths:
        if path.name in ROLES:
            shutil.rmtree(path, ignore_errors=True)
            continue
        for name in _VERLS_FOLDERS:
            shutil.rmtree(path / name, ignore_errors=True)
        for name in (LOADER_FILE, MANIFEST_FILE, *reversed(_PLUGIN_FILES)):
            (path / name).unlink(missing_ok=True)
        with suppress(OSError):
            path.rmdir()
