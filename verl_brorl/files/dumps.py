"""Reads the files `STEP.jsonl` that verl writes to `rollout_data_dir` and `validation_data_dir`, as a run's history.

A row has the rendered prompt as `input`, the response as `output`, the gold as `gts`, and a `score`. The V1 trainer
adds a `uid`. The older trainer adds what the reward function returns, as both do in validation.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean, mode
from typing import Any, NamedTuple

import orjson

from verl_brorl.errors import UsageError
from verl_brorl.files.records import TRAIN, VAL, ProblemName
from verl_brorl.files.transcripts import Example, pick
from verl_brorl.record.table import make_visits
from verl_brorl.rewards.extras import is_finite
from verl_brorl.rewards.spec import is_right
from verl_brorl.run_log import FILE_NAME, History, ProblemCount, Step
from verl_brorl.text.identity import fingerprint, gold_id
from verl_brorl.text.templated import TemplatedPrompts

SOURCE = "dumped"  # a dump does not name a row's data_source
EQUAL_SCORES = "equal_scores"  # in a step's `groups`: the share of its rollouts whose group gave them no advantage
ONLY_FOR_DUMPS = "--right-at is for the dumps of stock verl. A run's log and an evaluation hold their own verdicts"

_BUFFER_BYTES = 1 << 20
_FILE = re.compile(r"\d{1,9}\.jsonl")
_KEY = re.compile(r"(.+)_(\d+)_\d+")  # of a group, a rollout, and one of its outputs
_PADDING = re.compile(r"pad[0-9a-f]{32}")
_DATE = re.compile(r"(?m)^(?:Today Date|Current date): .*")  # the templates of Llama 3 and gpt-oss write today's
# verl's own columns, and those that the plugin adds.
_NON_REWARD_COLUMNS = {"input", "output", "gts", "score", "step", "uid", "request_id", "reward"}
_NON_REWARD_COLUMNS |= {"is_expert", "is_later", "prefix_len", "correct", "advantage", "weight"}


NameFilter = Callable[[str, str], bool]  # of a partition and a problem's id


class _Place(NamedTuple):
    """Where a row starts in a dump. Texts stay on the disk until they are shown."""

    file: Path
    offset: int

    def read(self) -> dict[str, Any]:
        """Reads the dumped row at this offset."""
        with self.file.open("rb") as lines:
            lines.seek(self.offset)
            return _parse_json(lines.readline())


class _Rollout(NamedTuple):
    problem: str
    group: str
    is_right: bool
    is_later: bool
    score: float
    parts: dict[str, float]
    place: _Place


def dump_folders(path: Path) -> list[Path]:
    """Returns the folder if it holds dumps, and otherwise its subfolders that do. A run log takes their place."""
    if not path.is_dir() or (path / FILE_NAME).exists():
        return []
    return [path] if _dump_files(path) else sorted(filter(_dump_files, path.iterdir()))


def _dump_files(folder: Path) -> list[Path]:
    """Returns a folder's `STEP.jsonl` files, in the order of their steps."""
    files = (file for file in folder.glob("*.jsonl") if _FILE.fullmatch(file.name))
    return sorted(files, key=lambda file: int(file.stem))


def detect_partition(folder: Path) -> str:
    """Returns TRAIN or VAL, by whether a folder holds verl's dumps of training rollouts or of validations.

    Validation adds a column `reward`. Under the older trainer a reward function may too, or may hide that one.
    """
    files = _dump_files(folder)
    firsts = ((file, row) for file in reversed(files) for _, row in islice(_read_rows(file), 1))
    if not (latest := list(islice(firsts, 2))):
        return TRAIN
    row = latest[0][1]
    if "uid" in row or not ("reward" in row or files[0].stem == "0"):
        return VAL if "reward" in row else TRAIN
    prompts = [{str(row["input"]) for _, row in _read_rows(file)} for file, _ in latest]
    return VAL if len(set.intersection(*prompts)) > len(prompts[0]) / 2 else TRAIN  # only validation repeats them


class Dumps:
    """One run's dumps, read as its history. They have no times or counts of tokens, so the steps have 0 for both."""

    def __init__(self, folders: Sequence[Path], right_at: float | None = None) -> None:
        self.history = History()
        self.examples: list[Example] = []  # of the latest step, or else of the latest validation
        self._right_at = 1.0 if right_at is None else right_at
        self._warns_of_partial_scores = right_at is None
        self._left_out = Counter[str]()  # rows, by reason
        self._grades: dict[str, Counter[float]] = defaultdict(Counter)  # what was compared with `right_at`
        self._places: dict[str, dict[str, _Place]] = {TRAIN: {}, VAL: {}}
        partitions, named = list(map(detect_partition, folders)), ", ".join(map(str, folders))
        if len(set(partitions)) < len(folders):
            raise UsageError(f"{named} hold the dumps of several runs: name each run's folders")
        for folder, partition in zip(folders, partitions, strict=True):
            for file in _dump_files(folder):
                self._add_file(file, partition if int(file.stem) else VAL)  # one folder may have served for both
        if not (self.history.steps or self.history.validations):
            raise UsageError(f"the dumps in {named} have no whole row with a finite score yet")

    def names(self, partition: str, is_wanted: NameFilter | None = None) -> Iterator[ProblemName]:
        """Yields the id and the rendered prompt of each problem in the partition that `is_wanted` accepts."""
        for problem, place in self._places[partition].items():
            if is_wanted is None or is_wanted(partition, problem):
                yield ProblemName(partition, problem, SOURCE, None, str(place.read()["input"]))

    def prompts(self, partition: str) -> TemplatedPrompts:
        """Returns an index of the partition's rendered prompts, in which a data row's prompt can be looked up."""
        return TemplatedPrompts((name.problem, name.text) for name in self.names(partition))

    def faults(self) -> Iterator[tuple[int, str]]:
        """Yields what can make the figures wrong, each as a count, which may be 0, and the words that follow it."""
        for reason, count in self._left_out.items():
            yield count, f"dumped row(s) are left out, as they {reason}"
        if not self._warns_of_partial_scores:
            return
        for partition, grades in self._grades.items():
            low, high = min(grades), max(grades)
            plain = {low, high} if is_right(high, None) else {low}
            graded = sum(count for grade, count in grades.items() if grade not in plain)
            yield graded, f"{partition} rollout(s) have partial scores, and are right from 1, or from --right-at"

    def _add_file(self, file: Path, partition: str) -> None:
        """Adds one dump file to the history as a step or a validation, and takes example responses from it."""
        if not (rollouts := self._read_rollouts(file)):
            return
        step, groups = int(file.stem), defaultdict(list)
        for rollout in rollouts:
            groups[rollout.problem if partition == VAL else rollout.group].append(rollout)
            self._places[partition].setdefault(rollout.problem, rollout.place)
        self._grades[partition].update(round(each.parts.get("acc", each.score), 3) for each in rollouts)
        if partition == VAL:
            counts = [ProblemCount(SOURCE, problem, *_count_right(group)) for problem, group in groups.items()]
            self.history.validations[step], self.history.gaps[step] = counts, {}
        else:
            self.history.steps[step] = _summarize_step(rollouts, list(groups.values()))
            self.history.method = {"n": mode(map(len, groups.values()))}
        if partition == TRAIN or not self.history.steps:
            picked = ((each, each.place.read()) for each in pick(rollouts, lambda each: (each.is_right, each.problem)))
            self.examples = [
                Example.truncated(each.is_right, each.score, row["input"], row["output"]) for each, row in picked
            ]

    def _read_rollouts(self, file: Path) -> list[_Rollout]:
        """Returns the scored rollouts that the model wrote in one dump file, without padding, experts or prefixed rows.

        A rollout with several outputs has the prompt of its first, and the score of its last.
        """
        rollouts: dict[Any, _Rollout] = {}
        problems: dict[tuple[str, str], str] = {}
        for offset, row in _read_rows(file, self._left_out):
            key = _KEY.fullmatch(uid := str(row.get("uid", "")))
            if _PADDING.match(uid) or row.get("is_expert") or row.get("prefix_len"):  # the model did not write these
                continue
            if not is_finite(score := row["score"]):
                self._left_out["have no finite score"] += 1
                continue
            name = key.groups() if key else offset
            if earlier := rollouts.get(name):
                problem, place = earlier.problem, earlier.place
            else:
                if (asked := (str(row["input"]), str(row.get("gts")))) not in problems:
                    problems[asked] = f"{fingerprint(_DATE.sub('', asked[0]))}:{gold_id(row.get('gts'))}"
                problem, place = problems[asked], _Place(file, offset)
            parts = {part: value for part, value in row.items() if part not in _NON_REWARD_COLUMNS and is_finite(value)}
            right = row["correct"] if "is_expert" in row else is_right(score, parts.get("acc"), self._right_at)
            group = key[1] if key else uid or problem
            rollouts[name] = _Rollout(problem, group, bool(right), bool(row.get("is_later")), score, parts, place)
        return list(rollouts.values())


def _read_rows(file: Path, left_out: Counter[str] | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each JSON row of a dump with its byte offset, and counts the lines that are not JSON in `left_out`."""
    offset = 0
    with file.open("rb", buffering=_BUFFER_BYTES) as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = _parse_json(line)
            except (ValueError, RecursionError):
                if left_out is not None and line.strip():
                    left_out["are torn, or are not JSON"] += 1
            else:
                if not (isinstance(row, dict) and "input" in row and "output" in row and "score" in row):
                    raise UsageError(f"{file}, line {number}: a row of verl's dumps has input, output and score")
                yield offset, row
            offset += len(line)


def _parse_json(line: bytes) -> Any:
    try:
        return orjson.loads(line)  # several times as fast
    except ValueError:
        return json.loads(line)  # which reads NaN too


def _count_right(rollouts: Sequence[_Rollout]) -> tuple[int, int]:
    """Returns the number of rollouts, and the number of right ones."""
    return len(rollouts), sum(each.is_right for each in rollouts)


def _summarize_step(rollouts: Sequence[_Rollout], groups: Sequence[Sequence[_Rollout]]) -> Step:
    """Returns a step's figures from its dumped rollouts. Means and shares come from first rounds, as in the run log."""
    rounds = [[[each for each in group if each.is_later == is_later] for is_later in (False, True)] for group in groups]
    visits = make_visits(
        ((first or later)[0].problem, *_count_right(first), *_count_right(later)) for first, later in rounds
    )
    if not (first_rounds := [first for first, _ in rounds if first]):
        return Step(0, 0, len(rollouts), None, visits=visits)
    unbiased = [each for first in first_rounds for each in first]
    tallies = list(map(_count_right, first_rounds))
    without_advantage = sum(len(first) for first in first_rounds if len({each.score for each in first}) == 1)
    parts = defaultdict(list)
    for rollout in unbiased:
        for name, value in rollout.parts.items():
            parts[name].append(value)
    shares = {
        "all_wrong": fmean(right == 0 for _, right in tallies),
        "mixed": fmean(0 < right < size for size, right in tallies),
        "all_right": fmean(right == size for size, right in tallies),
        EQUAL_SCORES: without_advantage / len(unbiased),
    }
    return Step(
        0,
        0,
        len(rollouts),
        fmean(each.is_right for each in unbiased),
        groups=shares if len(unbiased) > len(first_rounds) else None,  # under a critic, one rollout teaches by itself
        visits=visits,
        reward=fmean(each.score for each in unbiased),
        reward_parts={name: fmean(values) for name, values in sorted(parts.items())} or None,
    )
