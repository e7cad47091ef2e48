"""Validation that holds one group's tokens at most, and adds unbiased pass@k to verl's metrics."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
import transfer_queue as tq
from omegaconf import DictConfig
from verl.utils import tensordict_utils as tu

from verl_brorl.config.derived import scores_after_sampling, shows_validation
from verl_brorl.core import pass_at_k, powers_of_two
from verl_brorl.rewards.extras import finite_or_none, is_finite, without_reward
from verl_brorl.rewards.spec import is_right
from verl_brorl.rows import VALIDATION, Group, GroupSampler, Row
from verl_brorl.run_log import Gaps, ProblemCount, RunLog
from verl_brorl.text.identity import without_gold
from verl_brorl.training.store import CHUNK_ROWS, Transcript, transcripts

# As in verl, which seeds anew for each problem and each k.
_DRAWS, _SEED = 1000, 42
# verl's spreads and bootstraps are about 100 keys for each data source. Beyond this many, `val-aux` keeps only means.
_MOST_SOURCES_IN_FULL = 16

ProblemKey = tuple[str, str]  # a data source and a uid
Columns = dict[str, list[Any]]


class Samples:
    """One validation's rollouts. Each method gives the arguments of one of verl's."""

    def __init__(self, groups: list[Group], texts: dict[str, Transcript]) -> None:
        self._groups, self.texts = groups, texts  # by key, if they are to be shown
        self._rollouts = [(group, row) for group in groups for row in group.outcome.rollouts]
        self._results = {
            row.key: {"reward": row.score} | without_reward(group.outcome.reward_info[row.key])
            for group, row in self._rollouts
        }

    def for_the_logger(self) -> tuple[Any, ...]:
        inputs, outputs, _ = zip(*(self.texts[key] for key in self._results), strict=True)
        return inputs, outputs, [result["reward"] for result in self._results.values()]

    def for_the_dump(self) -> tuple[Any, ...]:
        rows = [row for group in self._groups for row in sorted(group.outcome.rows, key=lambda row: row.position)]
        of_rollout = {row.rollout: self._results[row.key] for row in rows if row.is_final}
        columns = _columns([of_rollout[row.rollout] | {"uid": row.key} for row in rows])
        inputs, outputs, golds = zip(*(self.texts[row.key] for row in rows), strict=True)
        return inputs, outputs, golds, [row.score for row in rows], columns

    def for_the_metrics(self) -> tuple[Any, ...]:
        return (
            [group.source for group, _ in self._rollouts],
            [group.uid for group, _ in self._rollouts],
            _columns(list(self._results.values())),
            [row.num_turns for _, row in self._rollouts],
            {(group.source, group.uid): group.size for group in self._groups},
        )


class Validation:
    def __init__(
        self,
        config: DictConfig,
        sampler: GroupSampler,
        submit: Callable[[Any], None],
        tokenizer: Any,
        run_log: RunLog,
        name_problems: Callable[[Iterable[Group]], None],
    ) -> None:
        self._config, self._sampler, self._submit = config, sampler, submit
        self._tokenizer, self._run_log, self._name_problems = tokenizer, run_log, name_problems

    def sample(self, batches: Iterable[dict[str, Any]], step: int) -> Samples:
        groups: list[Group] = []
        texts: dict[str, Transcript] = {}
        for prompts in batches:
            # verl's batch is the whole file, and a TensorDict takes kilobytes for each cell of text.
            for first in range(0, len(prompts["raw_prompt"]), CHUNK_ROWS):
                self._start({name: column[first : first + CHUNK_ROWS] for name, column in prompts.items()}, step)
            stored: list[Row] = []
            for group in self._sampler.validation_groups():
                groups.append(group)
                stored += group.outcome.rows
                if len(stored) >= CHUNK_ROWS:
                    texts |= self._take(stored)
            texts |= self._take(stored)
        return Samples(groups, texts)

    def _start(self, prompts: dict[str, Any], step: int) -> None:
        uids = [str(uuid.uuid4()) for _ in prompts["raw_prompt"]]
        options = {"global_steps": step, "validate": True}
        batch = tu.get_tensordict(prompts | {"uid": np.array(uids, dtype=object)}, options)
        pending = {"is_prompt": True, "status": "pending", "global_steps": step}
        tq.kv_batch_put(uids, VALIDATION, tags=[pending] * len(uids))
        self._submit(batch)

    def _take(self, rows: list[Row]) -> dict[str, Transcript]:
        """Empties `rows`. They were stored only if their text is shown, which then moves here from TransferQueue."""
        keys, texts = [row.key for row in rows], {}
        if keys and shows_validation(self._config):
            texts = dict(zip(keys, transcripts(rows, VALIDATION, self._tokenizer), strict=True))
            tq.kv_clear(keys, VALIDATION)
        rows.clear()
        return texts

    def measure(
        self,
        step: int,
        sources: Sequence[Any],
        uids: Sequence[str],
        results: dict[str, list[Any]],
        requested: dict[tuple[str, str], int] | None,
    ) -> dict[str, float]:
        """Writes the validation to the run log, and returns its metrics. The sequences have an entry a sample."""
        metrics = validation_metrics(list(zip(sources, uids, strict=True)), _measurable(results), requested)
        groups, self._sampler.validated = self._sampler.validated, {}
        if scores_after_sampling(self._config):
            rewards, right_at = results.get("reward", []), self._config.brorl.right_at
            verdicts = [is_right(*pair, right_at) for pair in zip(rewards, results.get("acc", rewards), strict=True)]
            counts = count_problems([groups[uid] for uid in uids], verdicts)
        else:
            rows = [(group, row) for group in groups.values() for row in group.outcome.rollouts]
            counts = count_problems([group for group, _ in rows], [row.correct for _, row in rows])
        gaps = count_gaps(groups.values(), list(map(str, sources)), results)
        hashes = [(group.prompt_hash, without_gold(group.problem)) for group in groups.values()]
        self._name_problems(groups.values())
        self._run_log.record_validation(step, counts, sampling=self._sampling(), gaps=gaps, prompt_hashes=hashes)
        metrics["val-aux/lost_rollouts"] = sum(group.outcome.lost.total() for group in groups.values())
        return metrics | pass_at_k_metrics(counts, groups.values())

    def _sampling(self) -> dict[str, float]:
        """As in verl's agent loops, `val_kwargs.do_sample` has no part in it."""
        rollout = self._config.actor_rollout_ref.rollout
        settings = {name: rollout.val_kwargs[name] for name in ("temperature", "top_p", "top_k")}
        return settings | {"max_tokens": rollout.response_length}


def _columns(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _measurable(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """verl averages every column that does not start with text, and takes a majority vote on `pred`."""
    measurable: dict[str, list[Any]] = {}
    for name, column in columns.items():
        if name == "pred" and not all(value is None or is_finite(value) for value in column):
            measurable[name] = [None if value is None else str(value) for value in column]
        else:
            measurable[name] = finite_or_none(name, column)
    return measurable


def count_problems(group_of_sample: Sequence[Group], verdicts: Sequence[bool]) -> list[ProblemCount]:
    """Rows of the dataset with the same source and problem count as one."""
    by_problem = defaultdict(list)
    for group, verdict in zip(group_of_sample, verdicts, strict=True):
        by_problem[group.source, group.problem].append(bool(verdict))
    return [ProblemCount(*problem, len(samples), sum(samples)) for problem, samples in by_problem.items()]


def count_gaps(groups: Iterable[Group], sources: Sequence[str], results: dict[str, list[Any]]) -> dict[str, Gaps]:
    """`sources` and the columns of `results` have an entry for each sample that was scored."""
    asked, scored = Counter[str](), Counter(sources)
    for group in groups:
        asked[group.source] += group.size
    timeouts, errors = (
        Counter(
            source for source, flag in zip(sources, results.get(name, ()), strict=False) if is_finite(flag) and flag
        )
        for name in ("verifier_timeout", "verifier_error")
    )
    return {source: Gaps(size - scored[source], timeouts[source], errors[source]) for source, size in asked.items()}


def pass_at_k_metrics(counts: Sequence[ProblemCount], groups: Iterable[Group]) -> dict[str, float]:
    """k goes up to the fewest samples asked of any problem. One that lost samples uses all that it has left."""
    requested: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for group in groups:
        requested[group.source][group.problem] += group.size
    return {
        f"val-core/{source}/acc/pass@{k}": fmean(
            pass_at_k(count.samples, count.correct, min(k, count.samples)) for count in counts if count.source == source
        )
        for source in dict.fromkeys(count.source for count in counts)
        for k in powers_of_two(min(requested[source].values()))
    }


# verl's validation metrics, under its names and with its values. Its bootstrap is a Python loop; this is on arrays.


def validation_metrics(
    problems: Sequence[ProblemKey], results: Columns, requested: Mapping[ProblemKey, int] | None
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
    in_full = len({source for source, _ in requested or problems}) <= _MOST_SOURCES_IN_FULL
    return {
        f"{section}/{source}/{name}/{statistic}": fmean(of_source[name][statistic])
        for source, of_source in figures.items()
        for name in of_source
        for statistic, section in _sections(of_source[name], name == ("acc" if "acc" in of_source else "reward"))
        if in_full or section == "val-core" or statistic.startswith("mean@")
    }


def _by_problem(
    problems: Sequence[ProblemKey], results: Columns, requested: Mapping[ProblemKey, int]
) -> dict[ProblemKey, Columns]:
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
