"""What a run does with its record: it enters each step's groups, and samples prompts by their history."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.methods import CHOICES
from verl_brorl.methods.plans import next_prefix
from verl_brorl.record.successes import Successes, is_rare
from verl_brorl.record.table import (
    PromptHistory,
    PromptRecord,
    Status,
    make_visits,
    pool_visits_by_problem,
    problem_id_to_int,
)
from verl_brorl.rows import Group, StepReport
from verl_brorl.text.identity import ProblemIds, possible_ids, without_gold


class PromptTracker:
    """Each training prompt's history and kept success, and the choice of the prompts to sample.

    It changes only between steps, and only the driver's main thread uses it.
    """

    def __init__(self, settings: Settings, seed: int = 0, ids: ProblemIds | None = None) -> None:
        self.ids = ids or ProblemIds()
        self._settings, self.choice = settings, CHOICES[settings.choice](settings)
        self.record, self.successes = PromptRecord(), Successes(settings.record.max_kept_mb * 1e6)
        self._rng, self._skipped = np.random.default_rng(seed), 0

    def problem_id(self, prompt: Mapping[str, Any]) -> str:
        """Returns the id under which the record knows a dataset's row.

        The id includes the gold if the prompt has several, and still does once the other golds have left the data.
        """
        id_with_gold, prompt_id = possible_ids(prompt["raw_prompt"], prompt)
        if prompt_id in self.ids.with_several_golds or self.record.history(id_with_gold).visits:
            return id_with_gold
        return prompt_id

    def history(self, problem: str) -> PromptHistory:
        """Returns the problem's history of visits.

        Until its first visit, that is its prompt's history, from the time when the record did not tell golds apart.
        """
        own = self.record.history(problem)
        return own if own.visits else self.record.history(without_gold(problem))

    def should_sample(self, prompt: Mapping[str, Any]) -> bool:
        """Decides at random whether to sample the prompt now or to skip it, by the chance that its history gives.

        The floor holds for every choice, so that no prompt is retired and a step always fills.
        """
        chance = self.choice.chance(self.history(self.problem_id(prompt)), prompt)
        if not 0 <= chance <= 1:
            raise UsageError(f"brorl.choice={self._settings.choice} gave a chance of {chance}. Keep it from 0 to 1.")
        is_sampled = self._rng.random() < max(chance, self._settings.revisit.floor)
        if not is_sampled:
            self._skipped += 1
        return bool(is_sampled)

    def attach_history(self, group: Group) -> None:
        """Gives a starting group its problem's history, and its kept success under `brorl.expert.own`.

        Read any later, they would depend on how long the responses were.
        """
        group.history = self.history(group.problem)
        if self._settings.expert.own:
            group.own_success = self.successes.by_problem.get(group.problem)

    def record_step(self, step: int, groups: Sequence[Group], report: StepReport) -> None:
        """Enters a step's groups into the record, keeps their rare successes, and adds the figures to `report`."""
        visited = [(group, counts) for group in groups if any(counts := _count_rollouts(group))]
        report.visits = make_visits((group.problem, *counts) for group, counts in visited)
        pooled = pool_visits_by_problem(report.visits)
        new = pooled["problem"][self.record.add(step, pooled)].tolist()
        first_group_by_number = {problem_id_to_int(group.problem): group for group, _ in reversed(visited)}
        report.new_prompts = [first_group_by_number[number] for number in new]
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
        report.metrics |= self._prompt_metrics() | dict(self.choice.observe(groups) or {})
        self._skipped = self.successes.dropped = 0

    def _prompt_metrics(self) -> dict[str, float]:
        """Returns the `brorl/prompts/` metrics of the whole record, and the number of prompts skipped in this step."""
        counts = self.record.counts()
        metrics: dict[str, float] = {"kept": len(self.successes.by_problem), "dropped": self.successes.dropped}
        if (accuracy := self.record.accuracy()) is not None:
            visited = sum(counts.values())
            metrics |= {"visited": visited, "accuracy": accuracy}
            metrics |= {status.name.lower(): counts[status] / visited for status in Status}
        skipped = {"brorl/sampling/skipped": self._skipped} if self._settings.skips_prompts else {}
        return {f"brorl/prompts/{name}": value for name, value in metrics.items()} | skipped

    def state_dict(self) -> dict[str, Any]:
        """Returns the random state and the choice's state. The record and the successes have files of their own."""
        return {"draws": self._rng.bit_generator.state, "choices": {self._settings.choice: self.choice.state_dict()}}

    def load_state_dict(self, state: Mapping[str, Any], restore_rng: bool = True) -> None:
        """Restores what `state_dict` returned. A choice that the checkpoint's run did not use starts afresh."""
        if restore_rng:
            self._rng.bit_generator.state = state["draws"]
        if choice_state := state["choices"].get(self._settings.choice):
            self.choice.load_state_dict(choice_state)


def _count_rollouts(group: Group) -> tuple[int, int, int, int]:
    """Returns four counts: the first round's rollouts, its right ones, the later rollouts, and their right ones."""
    rollouts = group.outcome.rollouts
    first = [row.correct for row in rollouts if not row.is_later]
    later = [row.correct for row in rollouts if row.is_later] if len(first) < len(rollouts) else ()
    return len(first), sum(first), len(later), sum(later)
