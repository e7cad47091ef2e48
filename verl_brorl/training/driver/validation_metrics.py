"""verl's validation metrics, under its names and with its values. Its bootstrap is a Python loop; this is on arrays."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np

from verl_brorl.core import powers_of_two

# As in verl, which seeds anew for each problem and each k.
_DRAWS, _SEED = 1000, 42

Problem = tuple[str, str]  # a data source and a uid
Columns = dict[str, list[Any]]


def validation_metrics(
    problems: Sequence[Problem], results: Columns, requested: Mapping[Problem, int] | None
) -> dict[str, float]:
    """`problems` and each column of `results` have an entry for each sample. `requested` counts the lost ones too."""
    figures: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for (source, _), columns in _by_problem(problems, results, requested or {}).items():
        predictions = columns.get("pred", [None])
        for name, column in columns.items():
            values = [value for value in column if value is not None]
            if values and not isinstance(values[0], str):
                can_vote = None not in predictions and len(predictions) == len(values)
                for statistic, figure in _statistics(tuple(values), tuple(predictions) if can_vote else ()):
                    figures[source][name][statistic].append(figure)
    return {
        f"{section}/{source}/{name}/{statistic}": fmean(of_source[name][statistic])
        for source, of_source in figures.items()
        for name in of_source
        for statistic, section in _sections(of_source[name], name == ("acc" if "acc" in of_source else "reward"))
    }


def _by_problem(
    problems: Sequence[Problem], results: Columns, requested: Mapping[Problem, int]
) -> dict[Problem, Columns]:
    samples = defaultdict(list)
    for index, problem in enumerate(problems):
        samples[problem].append(index)
    found = {
        problem: {name: [column[index] for index in indices] for name, column in results.items()}
        for problem, indices in samples.items()
    }
    with_acc = {source for (source, _), acc in zip(problems, results.get("acc", ()), strict=False) if acc is not None}
    for problem in (problem for problem in requested if problem[0] in with_acc):
        columns = found.setdefault(problem, {})
        scored = columns["acc_success_only"] = [acc for acc in columns.get("acc", ()) if acc is not None]
        columns["acc"] = scored + [0.0] * (requested[problem] - len(scored))  # a lost sample counts as wrong
    return found


def _sections(statistics: Mapping[str, Any], is_main: bool) -> Iterator[tuple[str, str]]:
    most = max(int(name.partition("@")[2].partition("/")[0]) for name in statistics)
    for name in statistics:
        is_core = is_main and name.startswith(("mean", "maj", "best")) and f"@{most}" in name
        yield name, "val-core" if is_core else "val-aux"


@lru_cache(maxsize=256)  # a reward's score and acc are mostly equal, and its other keys mostly 0
def _statistics(column: tuple[float, ...], predictions: tuple[Any, ...]) -> list[tuple[str, float]]:
    values, n = np.array(column, dtype=float), len(column)
    statistics = [(f"mean@{n}", values.mean())] + [(f"std@{n}", values.std())] * (n > 1)
    numbers = {prediction: number for number, prediction in enumerate(dict.fromkeys(predictions))}
    votes = np.array([numbers[prediction] for prediction in predictions])
    for k in sorted({*powers_of_two(n), n} - {1}):
        picks = _picks(n, k)
        drawn = values[picks]
        outcomes = {"best": drawn.max(0), "worst": drawn.min(0)}
        if predictions:
            outcomes["maj"] = drawn[_first_of_majority(votes[picks], len(numbers)), np.arange(_DRAWS)]
        for name, outcome in outcomes.items():
            statistics += [(f"{name}@{k}/mean", outcome.mean()), (f"{name}@{k}/std", outcome.std())]
    return statistics


@lru_cache(maxsize=32)
def _picks(n: int, k: int) -> np.ndarray:
    """A column for each draw of k samples, with replacement."""
    return np.random.RandomState(_SEED).choice(n, (_DRAWS, k)).T.copy()


def _first_of_majority(votes: np.ndarray, kinds: int) -> np.ndarray:
    """In each column, the first place whose vote is as common as any."""
    ballots = votes + kinds * np.arange(_DRAWS)
    return np.bincount(ballots.ravel())[ballots].argmax(0)
