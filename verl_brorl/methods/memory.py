"""What a run does with its record: it enters each step's groups, and draws prompts by their history."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.methods import CHOICES
from verl_brorl.methods.plans import next_prefix
from verl_brorl.record.successes import Successes, is_rare
from verl_brorl.record.table import PromptHistory, PromptRecord, Status, record_number, visits_of, with_copies_pooled
from verl_brorl.rows import Group, StepReport
from verl_brorl.text.identity import ProblemIds, possible_ids, without_gold


class Memory:
    """It changes only between steps, and only the driver's main thread uses it."""

    def __init__(self, settings: Settings, seed: int = 0, ids: ProblemIds | None = None) -> None:
        self.ids = ids or ProblemIds()
        self._settings, self.choice = settings, CHOICES[settings.choice](settings)
        self.record, self.successes = PromptRecord(), Successes(settings.record.max_kept_mb * 1e6)
        self._rng, self._skipped = np.random.default_rng(seed), 0

    def problem_of(self, prompt: Mapping[str, Any]) -> str:
        """It keeps the gold in its id when the prompt's other golds leave the data."""
        of_gold, of_prompt = possible_ids(prompt["raw_prompt"], prompt)
        return of_gold if of_prompt in self.ids.with_several_golds or self.record.history(of_gold).visits else of_prompt

    def history(self, problem: str) -> PromptHistory:
        """Until its first visit, that of its prompt, from the time when the record did not tell the golds apart."""
        own = self.record.history(problem)
        return own if own.visits else self.record.history(without_gold(problem))

    def draws(self, prompt: Mapping[str, Any]) -> bool:
        """The floor holds for every choice, so that no prompt is retired and a step always fills."""
        chance = self.choice.chance(self.history(self.problem_of(prompt)), prompt)
        if not 0 <= chance <= 1:
            raise UsageError(f"brorl.choice={self._settings.choice} gave a chance of {chance}. Keep it from 0 to 1.")
        is_drawn = self._rng.random() < max(chance, self._settings.revisit.floor)
        self._skipped += not is_drawn
        return bool(is_drawn)

    def recall(self, group: Group) -> None:
        """At the group's start. Read later, it would depend on how long the responses were."""
        group.history = self.history(group.problem)
        if self._settings.expert.own:
            group.own_success = self.successes.by_problem.get(group.problem)

    def remember(self, step: int, groups: Sequence[Group], report: StepReport) -> None:
        """Enters the groups that ended in this step, and adds to its report."""
        visited = [(group, counts) for group in groups if any(counts := _counts(group))]
        report.visits = visits_of((group.problem, *counts) for group, counts in visited)
        pooled = with_copies_pooled(report.visits)
        new = pooled["problem"][self.record.add(step, pooled)].tolist()
        firsts = {record_number(group.problem): group for group, _ in reversed(visited)}
        report.first_met = [firsts[number] for number in new]
        for group, (samples, right, _, later_right) in visited:
            if group.outcome.success and (later_right or is_rare(right, samples)):
                self.successes.keep(group.problem, group.outcome.success[1])
            if not samples:  # a retry
                continue
            # An expert or a prefix has made the failure teach something, so skipping it would save nothing.
            if not right and self._settings.expert.has_traces and any(row.correct for row in group.outcome.rows):
                self.record.end_streak(group.problem)
            if self._settings.expert.use == "prefix" and (share := next_prefix(group)) is not None:
                self.record.set_prefix(group.problem, share)
        report.metrics |= self._metrics() | dict(self.choice.observe(groups) or {})
        self._skipped = self.successes.dropped = 0

    def _metrics(self) -> dict[str, float]:
        counts = self.record.counts()
        metrics: dict[str, float] = {"kept": len(self.successes.by_problem), "dropped": self.successes.dropped}
        if (accuracy := self.record.accuracy()) is not None:
            metrics |= {"visited": (visited := sum(counts.values())), "accuracy": accuracy}
            metrics |= {status.name.lower(): counts[status] / visited for status in Status}
        skipped = {"brorl/sampling/skipped": self._skipped} if self._settings.skips else {}
        return {f"brorl/prompts/{name}": value for name, value in metrics.items()} | skipped

    def state_dict(self) -> dict[str, Any]:
        """Without the record and the successes, which have files of their own."""
        return {"draws": self._rng.bit_generator.state, "choices": {self._settings.choice: self.choice.state_dict()}}

    def load_state_dict(self, state: Mapping[str, Any], keeps_draws: bool = True) -> None:
        """A choice that the checkpoint's run did not use starts afresh."""
        if keeps_draws:
            self._rng.bit_generator.state = state["draws"]
        if of_choice := state["choices"].get(self._settings.choice):
            self.choice.load_state_dict(of_choice)


def _counts(group: Group) -> tuple[int, int, int, int]:
    rollouts = group.outcome.rollouts
    first = [row.correct for row in rollouts if not row.is_later]
    later = [row.correct for row in rollouts if row.is_later] if len(first) < len(rollouts) else ()
    return len(first), sum(first), len(later), sum(later)
