"""A run's checkpoints as folders: which is the latest whole one, which to remove, and why one could not be written."""

import errno
import os
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from verl.utils.checkpoint.checkpoint_manager import get_checkpoint_tracker_filename

STATE_FILE = "brorl.json"
ROLES = ("actor", "critic")
_PREFIX = "global_step_"
# torch reports a failed write without the system's reason.
_TORCHS_FAILED_WRITES = ("unexpected pos", "failed writing file", "iostream error")
_SIGNS_OF_A_FULL_DISK = (*_TORCHS_FAILED_WRITES, os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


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
    for name in ("data.pt", STATE_FILE):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def tells_of_a_full_disk(error: Exception) -> bool:
    """By its text, since Ray wraps a worker's error."""
    return any(sign in str(error) for sign in _SIGNS_OF_A_FULL_DISK)
