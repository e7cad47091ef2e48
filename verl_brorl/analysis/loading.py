"""From the paths that a user gives to runs: logs, evaluations and stock verl's dumps, each with its parent."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from verl_brorl.analysis.costs import COMPUTE, COSTS, GENERATED, ROLLOUTS, Cost
from verl_brorl.analysis.runs import Run, with_validations
from verl_brorl.errors import UsageError
from verl_brorl.files.dumps import ONLY_FOR_DUMPS, Dumps, detect_partition, dump_folders
from verl_brorl.files.evaluations import PASS_RATES_FILE, SETTINGS_FILE, damaged, read_settings
from verl_brorl.files.migrations import recover_sampling_and_gaps, rename_problems
from verl_brorl.files.records import VAL
from verl_brorl.files.visits import Log, find_parent
from verl_brorl.run_log import FILE_NAME, Gaps, History, ProblemCount, read_history

MAX_METHODS = 20  # As many as the plots have colours.
MAX_RUNS = 200


def load_runs(alone: Sequence[Path], groups: Mapping[str, Sequence[Path]], right_at: float | None = None) -> list[Run]:
    """Reads the lone runs and the named groups of seeds from their paths, and links each run to its parent."""
    singles = _find_dump_folders(alone)
    if not 1 <= (methods := len(singles) + len(groups)) <= MAX_METHODS:
        raise UsageError(f"a report takes 1 to {MAX_METHODS} runs or groups, not {methods}")
    if not all(name and seeds for name, seeds in groups.items()):
        raise UsageError("a group needs a name and then its runs: --group NAME RUN...")
    given: list[tuple[Path, list[Path], str | None]] = [(*each, None) for each in singles]
    given += [(*each, name) for name, seeds in groups.items() for each in _find_dump_folders(seeds)]
    if len(given) > MAX_RUNS:
        raise UsageError(f"a report takes up to {MAX_RUNS} runs in all its groups, not {len(given)}")
    if right_at is not None and not any(dumped for _, dumped, _ in given):
        raise UsageError(ONLY_FOR_DUMPS)
    names = _unique_names([path for path, _, _ in given])
    if taken := groups.keys() & names[: len(singles)]:
        raise UsageError(f"{min(taken)} names both a group and a run outside it: give the group another name")
    runs = []
    for name, (path, dumped, group) in zip(names, given, strict=True):
        dumps = Dumps(dumped, right_at) if dumped else None
        if len(dumped) > 1 and path in dumped:  # its own name may be no more than "rollouts"
            name = max(name, str(Path(*path.absolute().parts[-2:])), key=len)
        history = dumps.history if dumps else _read_log(path)
        runs.append(Run(name, history, group=group, folder=_folder(path).resolve(), dumps=dumps))
    ids = {name: problem for run in runs for name, problem in run.history.problem_ids.items()}
    runs = [
        replace(run, history=_align_dump_ids(run, runs) if run.dumps else _migrate_problem_ids(run.history, ids))
        for run in runs
    ]
    return [_with_parent(run, runs) for run in runs]


def _find_dump_folders(paths: Sequence[Path]) -> list[tuple[Path, list[Path]]]:
    """Returns each run's path, with its folders of dumps. Rollouts and validations side by side are one run."""
    runs: list[tuple[Path, list[Path]]] = []
    for path in paths:
        dumped, earlier = dump_folders(path), runs[-1][1] if runs else []
        are_halves = dumped == [path] and runs and earlier == [runs[-1][0]]
        if are_halves and detect_partition(path) != detect_partition(earlier[0]):
            earlier += dumped
        else:
            runs.append((path, dumped))
    return runs


def _align_dump_ids(run: Run, reported: Sequence[Run]) -> History:
    """Returns a dumped run's history, its validation problems under the sources and ids that the others' logs give."""
    logged = [other for other in reported if not other.dumps]
    if not (run.dumps and logged and run.history.validations):
        return run.history
    prompts, found = run.dumps.prompts(VAL), {}
    for name in (name for other in logged for name in other.problem_names() if name.partition == VAL):
        if dumped := prompts.find([str(name.text)], str(name.problem).partition(":")[2]):
            found[str(name.source), str(name.problem)] = dumped

    def renamed(counts: Sequence[ProblemCount]) -> list[ProblemCount]:
        by_id, named = {count.problem: count for count in counts}, set(found.values())
        known = [replace(by_id[old], source=key[0], problem=key[1]) for key, old in found.items() if old in by_id]
        return known + [count for count in counts if count.problem not in named]

    return replace(run.history, validations={step: renamed(each) for step, each in run.history.validations.items()})


def _migrate_problem_ids(history: History, ids: Mapping[str, str]) -> History:
    """Returns the history with today's problem ids, so that a log of an earlier release compares with a later one."""
    return replace(
        history, validations={step: rename_problems(each, ids) for step, each in history.validations.items()}
    )


def _folder(path: Path) -> Path:
    """Returns the path if it is a folder, and otherwise the folder that holds it."""
    return path if path.is_dir() else path.parent


def _read_log(path: Path) -> History:
    """Reads a run log. For an evaluation whose log lacks sampling and gaps, its other files supply them."""
    history, folder = read_history(path), _folder(path)
    has_files = all((folder / name).is_file() for name in (SETTINGS_FILE, PASS_RATES_FILE))
    if history.evaluated and has_files and not history.gaps:
        settings = read_settings(folder)
        try:
            rows = pq.read_table(folder / PASS_RATES_FILE, columns=["data_source", "samples"]).to_pylist()
            sampling, missing = recover_sampling_and_gaps(settings, rows)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(folder, error) from error
        history.sampling[0] = [sampling]
        history.gaps[0] = {source: Gaps(missing=count) for source, count in missing.items()}
    return history


def _with_parent(run: Run, reported: Sequence[Run]) -> Run:
    """Returns the run linked to the one whose checkpoint it continues, if that is reported or found on disk."""

    def among(others: Sequence[Run], named: str | None) -> Log | None:
        log = Log(run.folder, replace(run.history, parent=named))
        return find_parent(log, [Log(other.folder, other.history) for other in others])

    named, dumped = run.history.parent, [other for other in reported if other.dumps]
    found = None if run.dumps else among([other for other in reported if not other.dumps], named)
    # A stock run's dumps need not lie beside its checkpoints.
    found = found or among([each for each in dumped if named and each.folder.is_relative_to(named)] or dumped, None)
    if not found:
        return run
    parent = next((other for other in reported if other.history is found.history), None)
    parent = parent or Run(
        found.folder.name, _migrate_problem_ids(found.history, run.history.problem_ids), folder=found.folder
    )
    parent = _with_parent(parent, reported)
    # The parent's validation of the checkpoint is this run's "before".
    history = with_validations(run.history, parent.history, lambda step: step == run.first_step)
    return replace(run, history=history, parent=parent)


def usable_cost(runs: Sequence[Run], name: str) -> Cost:
    """Returns the cost of that name. Where some run lacks compute, it is the nearest that all have."""
    if name not in COSTS:
        raise UsageError(f"the cost must be one of {', '.join(COSTS)}, not {name!r}")
    cost = COSTS[name]
    if any(run.dumps and run.history.steps for run in runs):
        if cost not in (COMPUTE, ROLLOUTS):
            raise UsageError(f"verl's dumps hold no {cost.label}: leave out --cost, which then counts rollouts")
        return ROLLOUTS
    return GENERATED if cost is COMPUTE and not all(run.logs_compute for run in runs) else cost


def _unique_names(paths: Sequence[Path]) -> list[str]:
    """Returns the shortest ends of the paths that tell the runs apart. Refuses a run that is given twice."""
    places = [path.parent if path.name == FILE_NAME else path for path in map(Path, map(os.path.abspath, paths))]
    real = [os.path.realpath(place) for place in places]  # a link to a run would count as another seed
    if len(set(real)) < len(real):
        raise UsageError(f"{max(real, key=real.count)} is given twice: name each run once")
    lengths = range(1, max(len(place.parts) for place in places) + 1)
    ends = ([str(Path(*place.parts[-length:])) for place in places] for length in lengths)
    return next(names for names in ends if len(set(names)) == len(names))
