"""What `prepare` reads of a training run, in the form in which `Evaluated` gives it of an evaluation."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from verl_brorl.errors import UsageError
from verl_brorl.files.dumps import Dumps
from verl_brorl.files.evaluations import SETTINGS_FILE
from verl_brorl.files.reading import Record
from verl_brorl.files.records import SUCCESSES_FILE, TRAIN, VAL, read_successes
from verl_brorl.files.visits import WHY_NO_VISITS, Visits
from verl_brorl.prepare.options import Tallies
from verl_brorl.record.successes import Success
from verl_brorl.record.table import make_visits
from verl_brorl.run_log import FILE_NAME
from verl_brorl.text.cells import cell
from verl_brorl.text.identity import gold_id, possible_ids
from verl_brorl.text.prompts import Message, message_text

_LATEST, _CHECKPOINT = "latest_checkpointed_iteration.txt", "global_step_"
_INSTEAD = "Run `verl-brorl evaluate` on its model, and give that folder"


def is_training_folder(folder: Path) -> bool:
    """Returns True for a run's or a checkpoint's folder and False for an evaluation's, and refuses any other."""
    if (folder / SETTINGS_FILE).exists():
        return False
    if _is_checkpoint(folder) or (folder / FILE_NAME).exists() or (folder / _LATEST).exists():
        return True
    raise UsageError(
        f"{folder} is not a folder that `verl-brorl evaluate` wrote, nor the trainer.default_local_dir of a run. "
        "--pass-rates also takes a stock run's trainer.rollout_data_dir"
    )


def _is_checkpoint(folder: Path) -> bool:
    return (folder / SUCCESSES_FILE).exists() or (folder.is_dir() and folder.resolve().name.startswith(_CHECKPOINT))


class TrainedRates:
    """Pass rates from a run's log, so the run may still be going, and needs no checkpoint."""

    NOT_FOUND_MESSAGE = (
        "training has not met the prompt, which it has yet to reach, found too long, or had in another form"
    )

    def __init__(self, folder: Path, tallies: Tallies) -> None:
        if _is_checkpoint(folder):
            raise UsageError(f"--pass-rates reads a run's log, and {folder} is a checkpoint. Give the run's folder")
        visits = Visits.read(folder)
        self._record = visits.record()
        if not len(self._record.rows):
            if not visits.unknown_steps:
                raise UsageError(f"the run in {folder} has not logged a step yet, so it has no pass rates")
            raise UsageError(f"the log in {folder} has no visits, so no pass rates. {WHY_NO_VISITS}. {_INSTEAD}")
        tallies.warnings.add(
            "step(s) are left out of the pass rates, as no log at hand has their visits", count=visits.unknown_steps
        )

    def key(self, row: Record, prompts: Iterable[list[Message]]) -> str | None:
        """Returns the problem id of the first of the row's `prompts` that training has sampled, or None."""
        keys = (key for prompt in prompts for key in possible_ids(prompt, row))
        return next((key for key in keys if self._record.history(key).visits), None)

    def pass_rate(self, key: str) -> float:
        """Returns the problem's pass rate over its recent visits in training."""
        return self._record.history(key).pass_rate or 0.0


class DumpedRates(TrainedRates):
    """Pass rates from stock verl's dumps of rollouts, or else of validations. They hold only rendered prompts."""

    NOT_FOUND_MESSAGE = (
        "no dumped prompt is this row's alone, as the run has yet to reach it, or had it in another form"
    )

    def __init__(self, folders: Sequence[Path], right_at: float | None, tallies: Tallies) -> None:
        dumps = Dumps(folders, right_at)
        steps, validations = dumps.history.steps, dumps.history.validations.items()
        by_step = {
            step: make_visits((c.problem, c.samples, c.correct, 0, 0) for c in each) for step, each in validations
        }
        visits = Visits.from_histories([dumps.history]) if steps else Visits(None, by_step, 0)
        self._record, self._prompts = visits.record(), dumps.prompts(TRAIN if steps else VAL)
        tallies.warnings.add("step(s) are left out of the pass rates, as they have no dump", count=visits.unknown_steps)
        for count, reason in dumps.faults():
            tallies.warnings.add(reason, count=count)

    def key(self, row: Record, prompts: Iterable[list[Message]]) -> str | None:
        """Returns the id of the dumped problem that matches one of the row's `prompts` and its gold, or None."""
        gold = gold_id(cell(row, "reward_model.ground_truth"))
        keys = (self._prompts.find(list(map(message_text, prompt)), gold) for prompt in prompts)
        return next((key for key in keys if key and self._record.history(key).visits), None)


class KeptSuccesses:
    """The right responses that a checkpoint has kept, or a run's latest checkpoint."""

    def __init__(self, folder: Path, tallies: Tallies) -> None:
        self._checkpoint, self.has_log_probs = _find_checkpoint(folder), False
        self._keys: set[str] = set()
        for key, success in self._read():
            if success.text:
                self._keys.add(key)
                self.has_log_probs |= success.log_probs is not None and success.token_ids is not None
            else:
                tallies.warnings.add("kept successes cannot be traces, as they call tools or were cut off")

    def key(self, row: Record, prompts: Iterable[list[Message]]) -> str | None:
        """Returns the problem id of the first of the row's `prompts` that has a kept response, or None."""
        return next((key for prompt in prompts for key in possible_ids(prompt, row) if key in self._keys), None)

    def right_responses(self, most: int) -> Iterator[tuple[str, Record]]:
        """Yields each kept response that has a text, with its problem's id. A run keeps only one a problem."""
        for key, success in self._read():
            if success.text:
                arrays = {"token_ids": success.token_ids, "log_probs": success.log_probs}
                lists = {name: each.tolist() for name, each in arrays.items() if each is not None}
                yield key, {"response": success.text} | lists

    def _read(self) -> Iterator[tuple[str, Success]]:
        """Yields the checkpoint's kept responses with their problems' ids, and refuses a damaged file."""
        try:
            yield from read_successes(self._checkpoint)
        except (KeyError, TypeError, ValueError) as error:
            damaged = f"{self._checkpoint / SUCCESSES_FILE} is damaged ({error!r:.200})"
            raise UsageError(f"{damaged}. Name another checkpoint") from error


def _find_checkpoint(folder: Path) -> Path:
    """Returns the folder if it is a checkpoint, or else its run's latest. Refuses one without kept responses."""
    if not _is_checkpoint(folder):
        if not (folder / _LATEST).exists():
            raise UsageError(f"{folder} has no checkpoint yet, and only a checkpoint has the kept successes")
        folder /= f"{_CHECKPOINT}{(folder / _LATEST).read_text(errors='replace').strip()}"
        if not folder.is_dir():
            raise UsageError(f"the run's latest checkpoint, {folder}, is gone. Name another {_CHECKPOINT}N")
    if not (folder / SUCCESSES_FILE).exists():
        raise UsageError(
            f"{folder} has no kept successes: an earlier release saved it, or a run with no record did. {_INSTEAD}"
        )
    return folder
