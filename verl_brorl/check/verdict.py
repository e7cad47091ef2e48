"""Finds what would waste a training run. An error means that it would crash or learn nothing; the rest are warnings."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from verl_brorl.check.cheating import try_cheats
from verl_brorl.check.scan import CheckReport, Example, Scan, domain_of, format_tally, scan
from verl_brorl.check.tokens import TokenCheck
from verl_brorl.evaluation.scoring import TimedReward
from verl_brorl.prepare.layout import LOG_PROBS_COLUMN, VERL_GOLD
from verl_brorl.prepare.selection import leak_groups
from verl_brorl.rewards.scoring import TIMEOUT_S
from verl_brorl.rewards.spec import is_right
from verl_brorl.text.chat_tokens import ModelOptions
from verl_brorl.text.identity import has_several_golds
from verl_brorl.text.prefixes import answer_start_index
from verl_brorl.text.terminal import Tally
from verl_brorl.text.turns import is_usable_trace, trace_as_text


@dataclass(frozen=True)
class CheckOptions:
    validation: tuple[str, ...] = ()
    prompt_key: str = "prompt"
    expert_key: str = "target"
    log_probs_key: str | None = None  # None: the column that `prepare` writes, if the file has it
    as_prefixes: bool = False  # the run has brorl.expert.use=prefix
    verify: bool = True
    reward_kwargs: dict[str, Any] = field(default_factory=dict)
    reward_timeout: float = TIMEOUT_S
    sample_size: int = 2500  # 0: every row
    model: ModelOptions | None = None
    max_model_len: int | None = None


def check(path: str, options: CheckOptions) -> CheckReport:
    """Runs all checks on a training file, and returns their errors, warnings and notes."""
    report = CheckReport()
    keys = options.prompt_key, options.expert_key
    log_probs_key = options.log_probs_key or LOG_PROBS_COLUMN
    file = scan(path, *keys, options.sample_size, options.reward_kwargs if options.verify else None, log_probs_key)
    report.errors += _format_errors(file, options.prompt_key)
    if not file.problems or VERL_GOLD not in file.columns:
        return report
    report.notes.append(f"{file.rows:,} rows, {file.rows_with_expert:,} with an expert trace")
    if len(file.sample) < file.sampled_from:
        report.notes.append(
            f"golds were parsed and traces tried on a random {len(file.sample):,} rows; --sample 0 takes them all"
        )
    report.errors += format_tally(file.unscorable, file.rows)
    _check_golds(file, options, report)
    report.warnings += _duplicate_warnings(file)
    for other in options.validation:
        _check_validation(file, other, options, report)
    # One loop for all calls, which the reward's locks belong to.
    with closing(TimedReward(options.reward_kwargs, options.reward_timeout)) as reward, asyncio.Runner() as loop:
        trial = _TraceJudge(reward, loop, options, verify=(verify := options.verify and not file.unscorable.total))
        _check_experts(file, options, trial, report)
        if verify:
            loop.run(try_cheats(file, reward, trial.failed_sources, not options.sample_size, report))
    if not options.as_prefixes:
        _check_log_probs(file, options, report)
    return report


def _format_errors(file: Scan, prompt_key: str) -> list[str]:
    """Returns the errors in the file's layout: no rows, missing columns, or malformed rows."""
    if not file.rows:
        return ["the file has no rows"]
    if missing := [name for name in (prompt_key, "data_source", VERL_GOLD) if name not in file.columns]:
        return [
            f"no column {', '.join(missing)}; the file has {', '.join(list(file.columns)[:30])}. "
            "Convert it with `verl-brorl prepare`"
        ]
    return format_tally(file.broken, file.rows)


def _check_golds(file: Scan, options: CheckOptions, report: CheckReport) -> None:
    """Reports gold answers that are missing, cannot be parsed, or name an option that the prompt lacks."""
    unparsed = Tally()
    for example in file.sample:
        domain = options.verify and domain_of(example, options.reward_kwargs)
        if domain and (problem := domain.gold_problem(example.gold, True)):
            unparsed.add(f"the gold {problem}", f"{example.place}: {str(example.gold)[:30]!r}")
    report.warnings += format_tally(file.without_gold, file.rows) + format_tally(unparsed, len(file.sample))
    guessing = report.errors if file.without_options.total > file.rows / 2 else report.warnings
    guessing += [
        f"{line}. Prepare it again, with --choices-column" for line in format_tally(file.without_options, file.rows)
    ]
    unusable = file.without_gold.total + unparsed.total * file.sampled_from / max(len(file.sample), 1)
    if unusable > len(file.problems) / 2:
        report.errors.append(
            "most golds are unusable, so the reward cannot pay for them. "
            "Check the gold column. If you train with another reward, name it in --reward-kwargs, or pass --no-verify"
        )


def _duplicate_warnings(file: Scan) -> list[str]:
    """Returns warnings on prompts that occur several times, with the same gold or with different ones."""
    problems, _, golds = file.problems.columns()
    warnings = []
    if (distinct := len(np.unique(problems ^ golds))) < len(problems):
        warnings.append(
            f"{len(problems) - distinct:,} of {file.rows:,} rows are duplicate prompts ({distinct:,} are distinct). "
            "If that is not on purpose, use `verl-brorl prepare --drop-duplicates`"
        )
    if conflicts := len(np.unique(problems[has_several_golds(problems, golds)])):
        warnings.append(
            f"{conflicts:,} duplicate prompt(s) have golds that differ, so each gold is a problem of its own. "
            "Unless the prompt hides the answer on purpose, correct them"
        )
    return warnings


def _check_validation(file: Scan, path: str, options: CheckOptions, report: CheckReport) -> None:
    """Reports a validation file's format errors, and how many of its prompts are in the training file too."""
    validation = scan(path, options.prompt_key, expert_key="", sample_size=1)
    report.errors += [f"{path}: {error}" for error in _format_errors(validation, options.prompt_key)]
    groups = leak_groups(*np.hstack([file.problems.columns(), validation.problems.columns()]))
    distinct = np.unique(groups[len(file.problems) :])
    if shared := int(np.isin(distinct, groups[: len(file.problems)]).sum()):
        report.warnings.append(f"overlap: {shared:,} of the {len(distinct):,} prompts of {path} are in this file too")
    elif len(distinct):
        report.notes.append(f"no prompt of {path} is in this file")


def _check_experts(file: Scan, options: CheckOptions, trial: "_TraceJudge", report: CheckReport) -> None:
    """Reports expert traces that are missing, that do not fit the model, or that the reward rejects."""
    if not file.rows_with_expert:
        cause = "holds no trace" if options.expert_key in file.columns else "is missing"
        need = "Only rl_plus, luffy and brorl_plus need them"
        need = "Prefixes then need brorl.expert.own=true" if options.as_prefixes else need
        report.warnings.append(f"no experts: the column {options.expert_key} {cause}. {need}")
    if not options.as_prefixes:
        file.tool_use.add_to_report(report)
    tokens = options.model and TokenCheck(options.model, report, options.max_model_len, options.as_prefixes)
    for example in tqdm(file.sample, desc="Trying traces", unit=" rows", delay=1, disable=None):
        texts = list(
            tokens.check_example(example) if tokens else map(trace_as_text, filter(is_usable_trace, example.traces))
        )
        trial.judge(example, trial.prefixes_with_answers(example) if options.as_prefixes else texts)
    if tokens:
        tokens.add_to_report(len(file.sample))
    report.errors += [f"{reason}. It was not tried on that source again" for _, reason in trial.failed]
    traces = sum(bool(text) for each in file.sample for text in each.traces)
    report.warnings += format_tally(trial.rejected, traces, "traces")
    report.notes += format_tally(trial.partial, traces, "traces")


class _TraceJudge:
    """Has the reward judge traces. A user's scorer also meets an empty response, once for each source."""

    def __init__(self, reward: TimedReward, loop: asyncio.Runner, options: CheckOptions, verify: bool) -> None:
        self._reward, self._loop, self._options, self._verify = reward, loop, options, verify
        self._works: dict[str, bool] = {}  # by source
        self.rejected, self.failed, self.partial = Tally(), Tally(), Tally()

    @property
    def failed_sources(self) -> set[str]:
        """Returns the data sources on which the reward has raised an error."""
        return {source for source, works in self._works.items() if not works}

    def prefixes_with_answers(self, example: Example) -> Iterator[str]:
        """Yields the traces that can give a prefix and have a final answer to judge. The others are counted."""
        for trace in filter(None, example.traces):
            if not isinstance(trace, str):
                self.rejected.add("it has several turns, so it gives no prefix", example.place)
            elif not trace[: answer_start_index(trace, example.gold)].strip():
                self.rejected.add("it starts with its answer, so it gives no prefix", example.place)
            elif self._lacks_answer(example, trace):
                self.partial.add("it has no final answer, which a prefix does not need", example.place)
            else:
                yield trace

    def judge(self, example: Example, traces: Iterable[str]) -> None:
        """Scores the example's traces, and counts those that the reward rejects."""
        if self._verify and example.data_source not in self._works and self._reward.has_scorer(example.data_source):
            self._is_right(example, "")
        for trace in traces:
            if self._verify and self._works.get(example.data_source, True) and self._is_right(example, trace) is False:
                self.rejected.add(self._explain_rejection(example, trace), example.place)

    def _explain_rejection(self, example: Example, rejected: str) -> str:
        """Returns the message that says what training will do with a trace that the reward rejects."""
        if self._options.as_prefixes:
            return "the reward rejects it, but training judges no trace for a prefix, and will use it"
        if self._lacks_answer(example, rejected):
            return "it has no final answer, so training will skip it unless it is for a prefix; see --expert-use"
        return "the reward rejects it, so training will skip it"

    def _lacks_answer(self, example: Example, trace: str) -> bool:
        """Returns whether the trace has no final answer. It is false under a user's scorer, which alone could tell."""
        domain = domain_of(example, self._options.reward_kwargs)
        return domain is not None and not domain.has_answer(trace)

    def _is_right(self, example: Example, response: str) -> bool | None:
        """Returns whether the reward accepts the response, or None if it fails, which marks the source as failed."""
        self._works[example.data_source] = False
        try:
            result = self._loop.run(self._reward.score(example.data_source, response, example.gold, example.for_reward))
        except (Exception, SystemExit) as error:
            self.failed.add(self._reward.explain(error), example.place)
            return None
        self._works[example.data_source] = True
        return is_right(result["score"], result["acc"])


def _check_log_probs(file: Scan, options: CheckOptions, report: CheckReport) -> None:
    """Reports a missing column of a teacher's log-probabilities, and values in it that are invalid."""
    if options.log_probs_key and options.log_probs_key not in file.columns:
        report.errors.append(f"--log-probs-key: there is no column {options.log_probs_key}")
    report.warnings += format_tally(file.bad_log_probs, file.traces_with_log_probs, "traces with log-probabilities")
    if file.traces_with_log_probs:
        unchecked = "" if options.model else ". Add --model to compare their lengths with the traces'"
        report.notes.append(f"{file.traces_with_log_probs:,} traces have a teacher's log-probabilities{unchecked}")
