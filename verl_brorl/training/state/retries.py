"""Growth's retries in a checkpoint. A dataset's row may hold any object, so they are pickled, like verl's data.pt."""

from collections.abc import Mapping
from pathlib import Path

from ray import cloudpickle

from verl_brorl.files.writing import write_atomically
from verl_brorl.methods.growth import Retry

FILE_NAME = "brorl_retries.pkl"


def save_retries(checkpoint: Path, retries: Mapping[str, Retry]) -> None:
    """Writes the prompts that are due for another round of rollouts into the checkpoint, if there are any."""
    if retries:
        write_atomically(
            checkpoint / FILE_NAME, cloudpickle.dumps({uid: vars(retry) for uid, retry in retries.items()})
        )


def load_retries(checkpoint: Path, restores_queue: bool, keeps_waiting: bool) -> dict[str, Retry]:
    """Returns the checkpoint's prompts that are due for another round of rollouts, by uid.

    Those that verl's restored queue holds go on in any case, and the others only with `keeps_waiting`.
    """
    if not (file := checkpoint / FILE_NAME).exists():
        return {}
    retries = {
        uid: Retry(**fields | {"has_started": fields["has_started"] and restores_queue})
        for uid, fields in cloudpickle.loads(file.read_bytes()).items()
    }
    return {uid: retry for uid, retry in retries.items() if retry.has_started or keeps_waiting}
