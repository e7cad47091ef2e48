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

from verl_brorl.config.derived import logs_validation_samples, scores_after_sampling
from verl_brorl.core import pass_at_k, powers_of_two
from verl_brorl.rewards.extras import finite_or_none, is_finite, without_reward
from verl_brorl.rewards.spec import is_right
from verl_brorl.rows import VALIDATION, Group, GroupSampler, Row
from verl_brorl.run_log import Gaps, ProblemCount, RunLog
from verl_brorl.text.identity import without_gold
from verl_brorl.training.store import CHUNK_ROWS, Transcript, read_transcripts

# As in verl, which seeds anew for each problem and each k.
_RESAMPLES, _SEED = 1000, 42
# verl's spreads and bootstraps are about 100 keys for each data source. Beyond this many, `val-aux` keeps only means.
_MOST_SOURCES_IN_FULL = 16

ProblemKey = tuple[str, str]  # a data source and a uid
Columns = dict[str, list[Any]]


class Samples:
    """One validation's rollouts, in the forms that verl's methods take as arguments."""

    def __init__(self, groups: list[Group], texts: dict[str, Transcript]) -> None:
        self._groups, self.texts = groups, texts  # by key, if they are to be shown
        self._rollouts = [(group, row) for group in groups for row in group.outcome.rollouts]
        self._results = {
            row.key: {"reward": row.score} | without_reward(group.outcome.reward_info[row.key])
            for group, row in self._rollouts
        }

    def logger_arguments(self) -> tuple[Any, ...]:
        """Returns the prompts, responses and rewards, as verl's `_maybe_log_val_generations` takes them."""
        inputs, outputs, _ = zip(*(self.texts[key] for key in self._results), strict=True)
        return inputs, outputs, [result["reward"] for result in self._results.values()]

    def dump_arguments(self) -> tuple[Any, ...]:
        """Returns each row's prompt, response, ground truth, score and extras, as `_dump_generations` takes them."""
        rows = [row for group in self._groups for row in sorted(group.outcome.rows, key=lambda row: row.position)]
        by_rollout = {row.rollout: self._results[row.key] for row in rows if row.is_final}
        columns = _to_columns([by_rollout[row.rollout] | {"uid": row.key} for row in rows])
        inputs, outputs, ground_truths = zip(*(self.texts[row.key] for row in rows), strict=True)
        return inputs, outputs, ground_truths, [row.score for row in rows], columns

    def metrics_arguments(self) -> tuple[Any, ...]:
        """Returns the sources, uids, results, turns and requested counts for verl's `_val_metrics_update`."""
        return (
            [group.source for group, _ in self._rollouts],
            [group.uid for group, _ in self._rollouts],
            _to_columns(list(self._results.values())),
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
        """Generates and scores rollouts for all validation prompts, and returns them."""
        groups: list[Group] = []
        texts: dict[str, Transcript] = {}
        for prompts in batches:
            # verl's batch is the whole file, and a TensorDict takes kilobytes for each cell of text.
            for first in range(0, len(prompts["raw_prompt"]), CHUNK_ROWS):
                self._submit_prompts(
                    {name: column[first : first + CHUNK_ROWS] for name, column in prompts.items()}, step
                )
            stored: list[Row] = []
            for group in self._sampler.validation_groups():
                groups.append(group)
                stored += group.outcome.rows
                if len(stored) >= CHUNK_ROWS:
                    texts |= self._pop_transcripts(stored)
            texts |= self._pop_transcripts(stored)
        return Samples(groups, texts)

    def _submit_prompts(self, prompts: dict[str, Any], step: int) -> None:
        """Gives each prompt a uid, marks it as pending in TransferQueue, and submits it for validation rollouts."""
        uids = [str(uuid.uuid4()) for _ in prompts["raw_prompt"]]
        options = {"global_steps": step, "validate": True}
        batch = tu.get_tensordict(prompts | {"uid": np.array(uids, dtype=object)}, options)
        pending = {"is_prompt": True, "status": "pending", "global_steps": step}
        tq.kv_batch_put(uids, VALIDATION, tags=[pending] * len(uids))
        self._submit(batch)

    def _pop_transcripts(self, rows: list[Row]) -> dict[str, Transcript]:
        """Returns the rows' transcripts by key, deletes the rows from TransferQueue, and empties the list `rows`.

        Rows are stored only if their text is logged or dumped. Otherwise there is no transcript.
        """
        keys, texts = [row.key for row in rows], {}
        if keys and logs_validation_samples(self._config):
            texts = dict(zip(keys, read_transcripts(rows, VALIDATION, self._tokenizer), strict=True))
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
        """Writes the validation to the run log, and returns its metrics. The sequences have one entry per sample."""
        metrics = validation_metrics(list(zip(sources, uids, strict=True)), _clean_for_metrics(results), requested)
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
        self._run_log.record_validation(step, counts, sampling=self._sampling_params(), gaps=gaps, prompt_hashes=hashes)
        metrics["val-aux/lost_rollouts"] = sum(group.outcome.lost.total() for group in groups.values())
        return metrics | pass_at_k_metrics(counts, groups.values())

    def _sampling_params(self) -> dict[str, float]:
        """Returns validation's sampling parameters. As in verl's agent loops, `val_kwargs.do_sample` plays no part."""
        rollout = self._config.actor_rollout_ref.rollout
        settings = {name: rollout.val_kwargs[name] for name in ("temperature", "top_p", "top_k")}
        return settings | {"max_tokens": rollout.response_length}


def _to_columns(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turns a list of dicts into a dict of lists, with None where a dict lacks a key."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _clean_for_metrics(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Returns the reward's columns with None for values that cannot be averaged, and a non-numeric `pred` as text.

    verl averages every column that does not start with text, and takes a majority vote on `pred`.
    """
    measurable: dict[str, list[Any]] = {}
    for name, column in columns.items():
        if name == "pred" and not all(value is None or is_finite(value) for value in column):
            measurable[name] = [None if value is None else str(value) for value in column]
        else:
            measurable[name] = finite_or_none(name, column)
    return measurable


def count_problems(group_of_sample: Sequence[Group], verdicts: Sequence[bool]) -> list[ProblemCount]:
    """Counts each problem's samples and correct samples. Dataset rows with the same source and problem are pooled."""
    by_problem = defaultdict(list)
    for group, verdict in zip(group_of_sample, verdicts, strict=True):
        by_problem[group.source, group.problem].append(bool(verdict))
    return [ProblemCount(*problem, len(samples), sum(samples)) for problem, samples in by_problem.items()]


def count_gaps(groups: Iterable[Group], sources: Sequence[str], results: dict[str, list[Any]]) -> dict[str, Gaps]:
    """Counts each data source's lost samples, verifier timeouts and verifier errors.

    `sources` and the columns of `results` have an entry for each sample that was scored.
    """
    asked, scored = Counter[str](), Counter(sources)
    for group in groups:
        asked[group.source] += group.size

    def count_flagged(column: str) -> Counter[str]:
        flags = zip(sources, results.get(column, ()), strict=False)
        return Counter(source for source, flag in flags if is_finite(flag) and flag)

    timeouts, errors = count_flagged("verifier_timeout"), count_flagged("verifier_error")
    return {source: Gaps(size - scored[source], timeouts[source], errors[source]) for source, size in asked.items()}


def pass_at_k_metrics(counts: Sequence[ProblemCount], groups: Iterable[Group]) -> dict[str, float]:
    """Returns each data source's mean unbiased pass@k, for the powers of two up to the fewest samples requested.

    A problem that lost samples uses all that it has left.
    """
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
    """Returns verl's validation metrics (mean, std, best, worst and maj@k), averaged over each source's problems.

    `problems` and each column of `results` have an entry for each sample. `requested` counts the lost ones too.
    """
    # Each problem's value, by source, column and statistic.
    figures: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for (source, _), columns in _group_by_problem(problems, results, requested or {}).items():
        predictions = columns.get("pred", [None])
        for name, column in columns.items():
            values = [value for value in column if value is not None]
            if values and not isinstance(values[0], str):
                can_vote = None not in predictions and len(predictions) == len(values)
                for statistic, figure in _bootstrap_statistics(tuple(values), tuple(predictions) if can_vote else ()):
                    figures[source][name][statistic].append(figure)
    in_full = len({source for source, _ in requested or problems}) <= _MOST_SOURCES_IN_FULL
    metrics = {}
    for source, by_column in figures.items():
        main_column = "acc" if "acc" in by_column else "reward"
        for name, statistics in by_column.items():
            for statistic, section in _assign_sections(statistics, is_main=name == main_column):
                if in_full or section == "val-core" or statistic.startswith("mean@"):
                    metrics[f"{section}/{source}/{name}/{statistic}"] = fmean(statistics[statistic])
    return metrics


def _group_by_problem(
    problems: Sequence[ProblemKey], results: Columns, requested: Mapping[ProblemKey, int]
) -> dict[ProblemKey, Columns]:
    """Splits the result columns by problem. In `acc`, a sample that was requested and lost counts as wrong."""
    samples = defaultdict(list)
    for index, problem in enumerate(problems):
        samples[problem].append(index)
    grouped = {
        problem: {name: [column[index] for index in indices] for name, column in results.items()}
        for problem, indices in samples.items()
    }
    with_acc = {source for (source, _), acc in zip(problems, results.get("acc", ()), strict=False) if acc is not None}
    for problem in (problem for problem in requested if problem[0] in with_acc):
        columns = grouped.setdefault(problem, {})
        scored = columns["acc_success_only"] = [acc for acc in columns.get("acc", ()) if acc is not None]
        columns["acc"] = scored + [0.0] * (requested[problem] - len(scored))  # a lost sample counts as wrong
    return grouped


def _assign_sections(statistics: Mapping[str, Any], is_main: bool) -> Iterator[tuple[str, str]]:
    """Yields each statistic's name with its section: val-core for the main column at the largest n, or val-aux."""
    largest_n = max(int(name.partition("@")[2].partition("/")[0]) for name in statistics)
    for name in statistics:
        is_core = is_main and name.startswith(("mean", "maj", "best")) and f"@{largest_n}" in name
        yield name, "val-core" if is_core else "val-aux"


@lru_cache(maxsize=256)  # a reward's score and acc are mostly equal, and its other keys mostly 0
def _bootstrap_statistics(column: tuple[float, ...], predictions: tuple[Any, ...]) -> list[tuple[str, float]]:
    """Returns one problem's mean and std, and its bootstrapped best@k, worst@k and maj@k, as named values."""
    values, n = np.array(column, dtype=float), len(column)
    statistics = [(f"mean@{n}", values.mean())]
    if n > 1:
        statistics.append((f"std@{n}", values.std()))
    numbers = {prediction: number for number, prediction in enumerate(dict.fromkeys(predictions))}
    votes = np.array([numbers[prediction] for prediction in predictions])
    for k in sorted({*powers_of_two(n), n} - {1}):
        indices = _bootstrap_indices(n, k)
        resampled = values[indices]
        outcomes = {"best": resampled.max(0), "worst": resampled.min(0)}
        if predictions:
            outcomes["maj"] = resampled[_majority_vote_index(votes[indices], len(numbers)), np.arange(_RESAMPLES)]
        for name, outcome in outcomes.items():
            statistics += [(f"{name}@{k}/mean", outcome.mean()), (f"{name}@{k}/std", outcome.std())]
    return statistics


@lru_cache(maxsize=32)
def _bootstrap_indices(n: int, k: int) -> np.ndarray:
    """Returns seeded indices into n samples, with one column for each resample of k with replacement."""
    return np.random.RandomState(_SEED).choice(n, (_RESAMPLES, k)).T.copy()


def _majority_vote_index(votes: np.ndarray, distinct_votes: int) -> np.ndarray:
    """Returns, for each column of votes, the index of the first vote that is as common as any."""
    ballots = votes + distinct_votes * np.arange(_RESAMPLES)
    return np.bincount(ballots.ravel())[ballots].argmax(0)
