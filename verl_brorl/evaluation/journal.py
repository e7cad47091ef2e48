"""An evaluation's folder while it runs: its settings, and a line for each sample that is drawn or scored again.

It notes what the samples and verdicts came from, so that a resume cannot mix two models or two rewards.
"""

import ast
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from verl_brorl import rewards
from verl_brorl.errors import UsageError
from verl_brorl.evaluation.samples import Sample
from verl_brorl.files.evaluations import SETTINGS_FILE, VERSION, read_settings
from verl_brorl.files.locking import lock
from verl_brorl.files.writing import write_atomically
from verl_brorl.rewards.spec import is_right

JOURNAL_FILE = "journal.jsonl"

Entry = dict[str, Any]
StoredSettings = dict[str, Any]

# A resume may change these. vLLM's only spread the work, so that a run which was out of memory can go on.
_FREE = {
    "engine_kwargs": r"\w+_parallel_size|gpu_memory_utilization|max_num_seqs|max_num_batched_tokens|enforce_eager",
    "reward_kwargs": "sandbox_fusion|unconfined_code|timeout_s|memory_mb|right_at",
}
_SECRET = re.compile(r"(?i)(?:.*[_-])?(?:token|key|secret|password|credentials?|authorization)")
_PLAIN_WORD = re.compile(r"[\w.-]{0,16}|sha256:[0-9a-f]{16}")


class Scoring(NamedTuple):
    """The two things on which a verdict depends: the reward, and the score from which a response is right."""

    scorer: str  # a `scorer_digest`
    right_at: float

    def is_current(self, entry: Entry) -> bool:
        """Returns whether a journal entry's verdict still holds under this reward, so that it needs no new score.

        A user's scorer may cost money, so its `grade` is kept, which serves under any `right_at`.
        """
        is_graded = entry.get("grade") is not None
        return entry.get("scorer") == self.scorer and (is_graded or entry.get("right_at") == self.right_at)


class Journal:
    """An append-only file of samples and their verdicts.

    Of several lines for one sample, the last counts. A verdict counts if it still holds under `scoring`.
    """

    def __init__(self, file: IO[bytes], shape: tuple[int, int], scoring: Scoring) -> None:
        self._file, self.scoring = file, scoring
        self._starts = np.zeros(shape, dtype=np.int64)  # of each sample's line, counted from 1
        self.scored = np.zeros(shape, dtype=bool)
        self.served_by: str | None = None
        for start, entry in _read_entries(file):
            self._index_entry(start, entry)

    def _index_entry(self, start: int, entry: Entry) -> None:
        """Remembers at which byte an entry's line starts, and whether it has a valid score."""
        self._starts[entry["row"], entry["sample"]] = start + 1
        self.scored[entry["row"], entry["sample"]] = self.scoring.is_current(entry)
        self.served_by = entry["served_by"] or self.served_by

    @property
    def is_drawn(self) -> bool:
        """Returns whether every sample has been generated, scored or not."""
        return bool(self._starts.all())

    def add(self, entry: Entry) -> None:
        """Appends an entry to the file, and flushes it."""
        self._index_entry(self._file.seek(0, 2), entry)
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def sample(self, row: int, number: int) -> Sample | None:
        """Reads the stored sample of this row and number, or returns None if there is none."""
        if not (start := int(self._starts[row, number])):
            return None
        self._file.seek(start - 1)
        return Sample.model_validate(json.loads(self._file.readline()))

    def __iter__(self) -> Iterator[Entry]:
        """Yields the entries of the samples that have a verdict."""
        for start, entry in _read_entries(self._file):
            place = entry["row"], entry["sample"]
            if self.scored[place] and self._starts[place] == start + 1:
                if entry["grade"] is not None and not entry["still_thinking"]:
                    entry["correct"] = is_right(entry["score"], entry["grade"], self.scoring.right_at)
                yield entry


def _read_entries(file: IO[bytes]) -> Iterator[tuple[int, Entry]]:
    """Yields each valid line's offset and entry.

    A line that is torn, or that holds no answer of the model's, is skipped, so its sample is drawn again.
    """
    start = file.seek(0)
    for line in file:
        with suppress(ValueError):
            entry = json.loads(line)
            sample = Sample.model_validate(entry)
            yield start, entry | dict(sample)
        start += len(line)


@contextmanager
def open_journal(
    folder: Path,
    settings: StoredSettings,
    shape: tuple[int, int],
    scoring: Scoring,
    on_resume: Callable[[StoredSettings], StoredSettings],
) -> Iterator[Journal]:
    """Opens and locks the folder's journal, new or resumed, and writes the settings beside it.

    Settings bind a folder from its first sample on, so a command that was mistyped can be corrected. `on_resume` takes
    the folder's settings, and gives those to go on with, or refuses.
    """
    settings, path = {"version": VERSION} | settings, folder / JOURNAL_FILE
    if not path.exists() and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} holds something other than an evaluation's journal. Choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        lock(file, "`evaluate`", f"another `evaluate` is writing to {folder}. Wait for it, or choose another --out")
        if size := file.tell():
            earlier = read_settings(folder)
            if not any("score" in entry for _, entry in _read_entries(file)):  # the reward may have been the mistake
                earlier["reward_kwargs"] = settings["reward_kwargs"]
            settings |= on_resume(earlier)
            file.seek(size - 1)
            file.write(b"" if file.read(1) == b"\n" else b"\n")
            file.flush()
        write_atomically(folder / SETTINGS_FILE, json.dumps(settings, indent=2).encode())
        yield Journal(file, shape, scoring)


def as_stored(settings: StoredSettings) -> StoredSettings:
    """Returns the settings as the folder keeps them: without secrets, and without options that a resume may change."""
    stored = json.loads(json.dumps(settings))
    for part, free in _FREE.items():
        stored[part] = {name: value for name, value in stored[part].items() if not re.fullmatch(free, name)}
    return stored | {"engine_kwargs": _without_secrets(stored["engine_kwargs"])}


def _without_secrets(value: Any) -> Any:
    """Returns the value without fields that are named like keys or passwords.

    Any longer text could be a key, or an address with one, so only its digest is kept.
    """
    if isinstance(value, dict):
        return {name: _without_secrets(each) for name, each in value.items() if not _SECRET.fullmatch(name)}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return short_digest(value) if isinstance(value, str) and not _PLAIN_WORD.fullmatch(value) else value


def short_digest(text: str) -> str:
    """Returns "sha256:" and the first 16 hexadecimal digits of the hash of the text."""
    return f"sha256:{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"


def check_resumed_settings(
    folder: Path, settings: StoredSettings, same_model: bool, earlier: StoredSettings
) -> StoredSettings:
    """Returns the settings with which to resume. Refuses any change from `earlier` that could change a sample."""
    earlier = as_stored(earlier)
    if changed := [name for name in settings if name != "server" and settings[name] != earlier.get(name)]:
        if changed == ["adapter"] and "adapter" not in earlier:
            raise UsageError(f"{folder} holds samples that were drawn without the LoRA adapter. Choose another --out")
        raise UsageError(
            f"{folder} holds samples with other settings: {', '.join(changed)}. "
            f"Choose another --out, or repeat the command that {SETTINGS_FILE} there describes"
        )
    if not ((now := settings.get("server")) and (before := earlier.get("server"))):
        return settings
    if changed := [name for name in before.keys() & now.keys() - {"address"} if before[name] != now[name]]:
        raise UsageError(
            f"the server now has another model under the name {settings['model']}, or serves it otherwise, than when "
            f"{folder} was sampled. These differ: {', '.join(sorted(changed))}. Choose another --out"
        )
    if before["address"] != now["address"] and not (same_model or "root" in before.keys() & now.keys()):
        raise UsageError(
            f"{folder} was sampled from a server at another address, and nothing shows that this one has the same "
            "model. Choose another --out, or add --same-model if it does"
        )
    return settings | {"server": before | now}


def scorer_digest(reward_kwargs: Mapping[str, Any], extra_info_digest: str) -> str:
    """Returns a digest of the reward, which changes with its limits, its code and the modules that it imports."""
    pending, seen = sorted(Path(rewards.__file__).parent.rglob("*.py")), set()
    for name in map(str, (reward_kwargs.get("scorers") or {}).values()):
        path = ("pkg://verl:" if name == "verl" else name).rpartition(":")[0].removeprefix("file://")
        if path.startswith("pkg://"):
            pending += _module_files(re.split("[./]", path.removeprefix("pkg://"))[0], whole=True)
        elif path:
            pending.append(Path(path))
    parts = [extra_info_digest, repr([reward_kwargs.get(name) for name in ("timeout_s", "memory_mb")])]
    while pending:
        if (file := pending.pop().resolve()) not in seen:
            seen.add(file)
            parts.append(hashlib.sha256(source := file.read_bytes()).hexdigest())
            if not _is_installed(file) or file.is_relative_to(Path(rewards.__file__).resolve().parent):
                for module in _third_party_imports(source):
                    pending += _module_files(module, beside=file.parent)
    return short_digest(" ".join(sorted(parts)))


@cache
def _third_party_imports(source: bytes) -> set[str]:
    """Returns the top-level modules that Python source imports, other than the standard library and this package."""
    modules = set()
    with suppress(SyntaxError, ValueError):  # a file that nothing imports may be broken
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"verl_brorl"}


def _module_files(module: str, beside: Path | None = None, whole: bool = False) -> Iterator[Path]:
    """Yields the files whose contents identify a module.

    Those are all of a user's own package, and of an installed one its metadata, which changes with its version.
    """
    places = [beside / f"{module}.py", beside / module] if beside else []
    with suppress(ValueError):  # a module that was made at run time
        if spec := find_spec(module):
            places += map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))
    for place in places:
        if _is_installed(place) and not (whole and module != "verl"):
            yield from place.parent.glob(f"{module}-*.dist-info/METADATA")
        else:
            yield from [place] if place.is_file() else place.rglob("*.py")


def _is_installed(path: Path) -> bool:
    """Returns whether the path lies in site-packages or dist-packages."""
    return bool({"site-packages", "dist-packages"} & set(path.parts))
