"""Skipping, own successes and prefixes, through the tracker of groups."""

import json
from itertools import count

import numpy as np
import pytest

from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.methods import CHOICES, PromptChoice, minibatches
from verl_brorl.methods.memory import Memory
from verl_brorl.record.successes import Success
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import Outcome, TrainRow

PROMPT = {"raw_prompt": [{"role": "user", "content": "?"}], "global_steps": 1}
GROW, PREFIX = {"max_n": 64, "budget": 10}, {"key": "target", "when": "unsolved", "use": "prefix"}


def row(number, right, **fields):
    scores = dict.fromkeys(("score", "reward", "filter_value"), float(right))
    return TrainRow(fields.pop("uid", "a"), number, 0, 1, 9, 1, 2, 1, 0, 0, correct=right, **scores, **fields)


class OnePrompt:
    def __init__(self, **keys):
        self.jobs, self.steps = [], count(1)
        self.tracker = GroupTracker(Settings(**keys), 8, 1, self.jobs.extend)
        self.memory = self.tracker.memory

    def visit(self, right, after_prefix=0, trace=None, longest=1.0):
        """`right` are the numbers of the right rollouts. The answer comes after the share `longest` of the trace."""
        self.tracker.open([PROMPT | {"uid": "a", "target": trace}])
        while self.jobs:
            job = self.jobs.pop()
            self.tracker.record(
                WorkerReport([("a", self._outcome(job, right, after_prefix, longest))], 0), lambda ended: None
            )
        group = self.tracker.groups.pop("a")
        self.report = group_metrics.report([group], 8, with_experts=False, scored=True)
        self.memory.remember(next(self.steps), [group], self.report)
        return group

    def _outcome(self, job, right, after_prefix, longest):
        if (job.prefix_share or job.experts_only) and not (job.expert_cell or job.own_success):
            return Outcome()
        if job.prefix_share:
            rows = [row(n, place < after_prefix, is_later=True, prefix_len=4) for place, n in enumerate(job.rollouts)]
            return Outcome(rows, prefix_share=min(job.prefix_share, longest))
        if job.experts_only:
            return Outcome([row(job.rollouts[0], True, is_later=True, is_expert=True)])
        found = [(number, Success(str(number))) for number in job.rollouts if number in right]
        rows = [row(number, number in right, is_later=job.is_later) for number in job.rollouts]
        return Outcome(rows, success=found[0] if found else None)


def test_a_prompt_is_drawn_by_its_streak_and_never_retired():
    run, drawn = OnePrompt(revisit={"solved": 0.5, "unsolved": 0.8, "floor": 0.2}), []
    for right in [range(8)] * 3 + [[], [], [3], []]:
        run.visit(right)
        drawn.append(np.mean([run.memory.draws(PROMPT) for _ in range(1500)]))
    assert drawn == pytest.approx([0.5, 0.25, 0.2, 0.8, 0.64, 1, 0.8], abs=0.04)
    run.visit([])
    assert run.report.metrics["brorl/sampling/skipped"] == round(1500 * (1 - drawn[-1]))


def test_a_users_choice_keeps_the_floor_and_its_state(monkeypatch):
    class Stubborn(PromptChoice):
        value = 0.0

        def chance(self, history, prompt):
            return self.value

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    monkeypatch.setitem(CHOICES, "stubborn", Stubborn)
    first, second = Memory(Settings(choice="stubborn"), 1), Memory(Settings(choice="stubborn"), 1)
    assert np.mean([first.draws(PROMPT) for _ in range(2000)]) == pytest.approx(0.05, abs=0.02)
    first.choice.value = 0.5
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [first.draws(PROMPT) for _ in range(50)] == [second.draws(PROMPT) for _ in range(50)]
    first.choice.value = float("nan")
    with pytest.raises(UsageError, match="stubborn gave a chance of nan"):
        first.draws(PROMPT)


def test_a_rare_success_is_the_expert_of_a_later_failure_which_then_does_not_grow():
    run = OnePrompt(grow=GROW, expert={"own": True})
    assert (run.visit(range(3)).size, run.memory.successes.by_problem) == (8, {})
    assert run.visit([15, 12]).size == 16
    taught = run.visit([])
    assert (taught.size, taught.own_success.text, taught.outcome.rows[-1].is_expert) == (9, "12", True)
    assert run.visit([5]).size == 8
    assert run.visit([]).own_success.text == "5"
    history = run.visit([]).history
    assert (history.last_success, history.streak) == (4, 0)  # an expert solves nothing, but its prompt is not skipped


def test_successes_are_kept_but_not_used_while_the_method_is_off():
    run = OnePrompt(grow=GROW)
    run.visit([12])
    assert (run.visit([]).size, run.report.metrics["brorl/prompts/kept"]) == (16, 1)


def test_a_prefix_follows_its_rollouts_until_it_is_gone_and_comes_back():
    run = OnePrompt(grow=GROW, expert=PREFIX)
    eighths = [8 * run.visit([], right, "t").outcome.prefix_share for right in [0, 0, 0, 0, 4, 1, 5, 8]]
    assert eighths == [4, 5, 6, 7, 7, 7, 7, 6]
    assert run.visit([], 8, "t", longest=0.2).history.prefix == 5 / 8
    assert run.visit(range(5), trace="t").history.prefix == 1 / 8  # shorter than what was used
    gone = run.visit([], trace="t")
    assert (gone.history.prefix, gone.size, gone.outcome.prefixed) == (0, 16, [])
    assert run.visit([], trace="t").outcome.prefix_share == 1 / 8


def test_rollouts_from_a_prefix_cost_but_solve_nothing():
    run = OnePrompt(grow=GROW | {"budget": 0.01}, expert=PREFIX)
    group = run.visit([], 8, "t")
    assert [each.number for each in group.outcome.rows] == list(range(16))
    assert (run.report.accuracy, run.report.rollouts, run.report.metrics["brorl/prompts/never_solved"]) == (0, 16, 1)
    assert run.tracker.plan.observe([group])["brorl/grow/extra_share"] == 0
    assert not group_metrics.is_informative(group.outcome.rows)
    assert group_metrics.is_informative(run.visit([], 3, "t").outcome.rows)


def test_a_group_with_no_trace_grows_and_its_own_success_then_gives_the_prefix():
    run = OnePrompt(grow=GROW, expert=PREFIX | {"own": True})
    assert [each.number for each in run.visit([9]).outcome.rollouts] == list(range(16))
    assert run.visit([]).outcome.prefix_share == 0.5


def test_each_of_a_prompts_two_groups_needs_a_baseline_and_passes_the_filter_alone():
    failed, plain = [row(n, False) for n in range(2)], [row(0, False, uid="b")]
    prefixed = [row(n, n == 2, is_later=True, prefix_len=3) for n in (2, 3)]
    assert minibatches.trainable(failed + prefixed + plain, filters=False) == failed + prefixed + plain
    assert minibatches.trainable(failed + prefixed + plain, filters=True) == prefixed + plain
    assert minibatches.trainable(failed + prefixed[:1], filters=False) == failed
    assert minibatches.groups_of(failed + prefixed).tolist() == [0, 0, 1, 1]
