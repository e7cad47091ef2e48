"""The default plan: its rounds, its cap and its budget, and that it leaves the gradient's direction alone."""

import functools
import itertools
import math
from collections import Counter

import numpy as np
import pytest
from omegaconf import OmegaConf

from verl_brorl.config.settings import ExpertSettings, GrowSettings, Settings
from verl_brorl.methods import ESTIMATORS, AdaptivePlan, minibatches
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import TRAIN, Group, Outcome, TrainRow
from verl_brorl.training.driver.update import advantages_of

UNSOLVED = ExpertSettings(key="target", when="unsolved")


def row(uid, number, correct, **fields):
    return TrainRow(uid, number, 0, 1, 1, 1, 2, 1, 0, 0, correct=correct, reward=float(correct), **fields)


class Run:
    """Each prompt has a function from a rollout's number to whether it is right, or to None if it is lost."""

    def __init__(self, n=8, cap=None, expert=None, **grow):
        self.jobs, settings = [], Settings(grow=GrowSettings(**grow), expert=expert or ExpertSettings())
        self.tracker = GroupTracker(settings, n, 1, self.jobs.extend)
        self.plan = self.tracker.plan
        if cap:
            self.plan.load_state_dict({"cap": cap})

    def open(self, *policies, trace="t"):
        prompt = {"raw_prompt": [], "global_steps": 1, "target": trace}
        self.tracker.open(prompt | {"uid": str(uid), "policy": policy} for uid, policy in enumerate(policies))
        return self

    def finish(self, rng=None):
        while self.jobs:
            job, outcome = self.jobs.pop(rng.integers(len(self.jobs)) if rng else -1), Outcome()
            experts = job.expert_places * bool(job.expert_cell)
            outcome.experts.update(used=experts)
            outcome.rows = [
                row(job.uid, n, True, is_expert=True, is_later=job.is_later) for n in job.rollouts[:experts]
            ]
            for number in job.rollouts[experts:] if not job.experts_only else ():
                if (correct := job.prompt["policy"](number)) is None:
                    outcome.lose("request", "")
                else:
                    outcome.rows.append(row(job.uid, number, correct, is_later=job.is_later))
                    outcome.reward_info[outcome.rows[-1].key] = {"acc": float(correct)}
            self.tracker.record(WorkerReport([(job.uid, outcome)], 0), lambda ended: None)
        return [self.tracker.groups.pop(uid) for uid in list(self.tracker.groups)]


def right_at(first):
    return lambda number: number == first


NEVER = right_at(-1)


def numbers(group):
    return sorted(row.number for row in group.outcome.rows)


@pytest.mark.parametrize(
    ("cap", "sizes"), [(None, [8, 16, 16, 16]), (100.9, [8, 64, 100, 100]), (1e6, [8, 64, 512, 512])]
)
def test_a_group_grows_by_the_factor_until_it_is_solved_or_meets_the_cap(cap, sizes):
    groups = Run(cap=cap, max_n=512, budget=99).open(*map(right_at, (7, 8, 64)), NEVER).finish()
    assert [numbers(group) for group in groups] == [list(range(size)) for size in sizes]


def test_a_group_keeps_the_cap_of_its_start_however_late_it_ends():
    run = Run(cap=32, max_n=512, budget=99).open(NEVER)
    run.plan.load_state_dict({"cap": 512})
    assert run.finish()[0].size == 32


def test_a_group_that_loses_most_of_its_rollouts_does_not_grow():
    groups = (
        Run(cap=512, max_n=512, budget=99)
        .open(lambda n: None, lambda n: False if n < 8 else None, lambda n: None if n < 3 else False)
        .finish()
    )
    assert [group.size for group in groups] == [8, 64, 512]


@pytest.mark.parametrize(
    ("max_n", "trace", "size", "experts"),
    [(64, "t", 9, [8]), (None, "t", 9, [8]), (64, None, 64, []), (None, None, 8, [])],
)
def test_an_expert_joins_only_an_unsolved_group_which_grows_only_without_one(max_n, trace, size, experts):
    solved, failed = Run(cap=64, expert=UNSOLVED, max_n=max_n, budget=9).open(right_at(7), NEVER, trace=trace).finish()
    assert (numbers(solved), numbers(failed), failed.size) == (list(range(8)), list(range(size)), size)
    assert [row.number for row in solved.outcome.rows + failed.outcome.rows if row.is_expert] == experts


def test_an_expert_in_every_group_does_not_stop_growth():
    (group,) = Run(expert=ExpertSettings(key="target"), max_n=512).open(NEVER).finish()
    assert (group.size, [row.number for row in group.outcome.rows if row.is_expert]) == (16, [0])


def test_metrics_of_accuracy_come_from_first_rounds_and_those_of_cost_from_all():
    run = Run(cap=64, max_n=512, budget=9)
    groups = run.open(lambda n: n < 2, lambda n: n >= 8, NEVER, lambda n: True).finish()
    metrics = group_metrics.report(groups, 8, with_experts=False, scored=True).metrics
    assert metrics["brorl/rollout/accuracy"] == metrics["brorl/reward/acc"] == 10 / 32
    assert [metrics[f"brorl/groups/{kind}"] for kind in ("all_wrong", "mixed", "all_right")] == [0.5, 0.25, 0.25]
    assert metrics["brorl/rollout/count"] == metrics["brorl/rollout/generated_tokens"] == 144
    assert run.plan.observe(groups) == {"brorl/grow/cap": 64, "brorl/grow/extra_share": 3.5, "brorl/grow/rescued": 0.25}


@pytest.mark.parametrize(
    ("cap", "budget", "policy", "after"),
    [
        (32, 1, NEVER, 32 * math.sqrt(2 / 4)),
        (32, 1, right_at(0), 32 * math.sqrt(2)),
        (400, 20, NEVER, 400 * math.sqrt(21 / 50)),
        (400, 1, NEVER, 32),  # what the step could afford
        (32, 99, right_at(0), 64),
        (16, 0.1, NEVER, 16),
        (400, 1, right_at(0), 512),
    ],
)
def test_the_cap_follows_the_budget_within_its_limits(cap, budget, policy, after):
    run = Run(cap=cap, max_n=512, budget=budget)
    run.plan.observe(run.open(policy).finish())
    assert run.plan.observe([]) == run.plan.observe([]) == {"brorl/grow/cap": pytest.approx(after)}


@pytest.mark.parametrize(("n", "max_n", "cap"), [(8, 512, 90.5), (8, 64, 64), (64, 512, 128), (8, 12, 12)])
def test_a_saved_cap_is_held_to_the_limits_of_the_resumed_run(n, max_n, cap):
    assert Run(n=n, cap=Run(cap=90.5, max_n=512).plan.state_dict()["cap"], max_n=max_n).plan.cap == cap


@pytest.mark.costly
@pytest.mark.parametrize(("shape", "budget"), [((0.3, 0.6), 1.0), ((0.2, 0.3), 3.0), ((0.3, 0.2), 0.5)])
def test_at_512_prompts_the_extra_rollouts_average_the_budget(shape, budget):
    rng, run, extras = np.random.default_rng(0), Run(max_n=512, budget=budget), []
    for _ in range(30):
        run.open(*(lambda _, rate=rate: rng.random() < rate for rate in rng.beta(*shape, size=512)))
        metrics = run.plan.observe(run.finish())
        extras += [metrics["brorl/grow/extra_share"]] * (16 < metrics["brorl/grow/cap"] < 512)
    assert len(extras) > 25
    assert np.mean(extras) == pytest.approx(budget, rel=0.1)


def test_a_hard_step_after_easy_ones_spends_at_most_three_budgets():
    run = Run(max_n=512)
    for _ in range(12):
        run.plan.observe(run.open(*[right_at(0)] * 32).finish())
    metrics = run.plan.observe(run.open(*[NEVER] * 32).finish())
    assert (metrics["brorl/grow/cap"], metrics["brorl/grow/extra_share"], run.plan.cap) == (512, 3, 32)


@pytest.mark.parametrize("seed", range(20))
def test_sizes_follow_from_rewards_alone_in_whatever_order_the_jobs_end(seed):
    rng = np.random.default_rng(seed)
    firsts, budget = rng.choice([0, 0, 0, 5, 9, 20, 70, -1], size=12), rng.choice([0.25, 1, 3])
    sizes = set()
    for _ in range(6):
        run = Run(cap=256, max_n=256, factor=2 + seed % 3, budget=budget).open(*map(right_at, firsts))
        run.tracker.cancel(list(run.tracker.groups.values())[rng.integers(12) :])
        groups = run.finish(rng)
        assert all(group.done for group in groups)
        sizes.add(tuple(len(group.outcome.rows) for group in groups))
    (sizes,) = sizes
    assert sum(sizes) - 12 * 8 <= 3 * budget * 12 * 8
    assert len({size for size, first in zip(sizes, firsts, strict=True) if not 0 <= first < size}) <= 1


def test_a_group_grows_at_once_if_the_others_cannot_take_its_share():
    run = Run(max_n=512).open(NEVER, NEVER)
    slow = run.jobs.pop()
    assert [group.size for group in run.finish()] == [16, 8]
    assert not slow.is_later


# A toy policy: a softmax over four responses, of which the first two are right.
PROBABILITIES, RIGHT = np.array([0.05, 0.15, 0.5, 0.3]), np.array([True, True, False, False])
SCORE_FUNCTIONS = np.eye(4) - PROBABILITIES


class Rotation:
    """Over all shifts, each rollout is drawn equally often, as under a uniform permutation."""

    def __init__(self, shift):
        self.permutation = lambda values: np.array(values[shift % len(values) :] + values[: shift % len(values)])


class PeekingPlan(AdaptivePlan):
    """Stops when it meets one particular wrong response, as a rule that read lengths would."""

    def next_round(self, group):
        return None if any(row.response_len == 3 for row in group.outcome.rows) else super().next_round(group)


def all_groups(plan, rows=(), rounds=0):
    """Each group that the plan can end with. A row's response is in its `response_len`."""
    group = Group("a", TRAIN, 2, "", "", Outcome(list(rows)), rounds, len(rows), cap=6)
    if not (round_ := plan.next_round(group)):
        yield list(rows)
        return
    for responses in itertools.product(range(4), repeat=round_.size):
        new = [row("a", len(rows) + n, bool(RIGHT[each]), is_later=rounds > 0) for n, each in enumerate(responses)]
        for each, response in zip(new, responses, strict=True):
            each.response_len = response
        yield from all_groups(plan, (*rows, *new), rounds + 1)


@functools.cache
def enumerated(plan_class):
    """Each group with its probability, and with its rows' weights as means over all draws."""
    found = []
    for rows in all_groups(plan_class(Settings(grow=GrowSettings(max_n=6, factor=2)), 2)):
        shifts, weights = math.lcm(*Counter(row.correct for row in rows).values()), np.zeros(len(rows))
        for shift in range(shifts):
            minibatches.split_whole_groups(rows, [1], 1, Rotation(shift))
            weights += [row.weight / shifts for row in rows]
        found.append((rows, PROBABILITIES[[row.response_len for row in rows]].prod(), weights))
    assert sum(probability for _, probability, _ in found) == pytest.approx(1)
    assert {len(rows) for rows, _, _ in found} == {2, 4, 6}
    return found


def cosine_with_grad_p(estimator, plan_class):
    algorithm = OmegaConf.create({"adv_estimator": estimator, "norm_adv_by_std_in_grpo": True, "pass_at_k": 1})
    expected = sum(
        probability
        * (weights * advantages_of(rows, algorithm, ExpertSettings()))
        @ SCORE_FUNCTIONS[[row.response_len for row in rows]]
        for rows, probability, weights in enumerated(plan_class)
    )
    grad_p = (PROBABILITIES * RIGHT) @ SCORE_FUNCTIONS
    return expected @ grad_p / np.linalg.norm(expected) / np.linalg.norm(grad_p)


@pytest.mark.parametrize("estimator", [name for name, estimator in ESTIMATORS.items() if not estimator.reads_tokens])
def test_a_prompts_expected_gradient_is_a_positive_multiple_of_grad_p(estimator):
    assert cosine_with_grad_p(estimator, AdaptivePlan) == pytest.approx(1, abs=1e-10)


def test_the_enumeration_notices_a_plan_that_reads_more_than_rewards():
    assert cosine_with_grad_p("maxrl", PeekingPlan) < 0.999


# Six responses with graded scores, of which the first three are right.
GRADED = np.array([0.02, 0.05, 0.08, 0.4, 0.3, 0.15]), np.array([1.4, 1.0, 1.1, 0.5, -1.0, 0.1])


def graded_gradient(plan, train_rows, rows=(), rounds=0):
    """A prompt's expected gradient, over every group and every draw of its rows."""
    (probabilities, scores), group = GRADED, Group("a", TRAIN, 2, "", "", Outcome(list(rows)), rounds, len(rows), cap=4)
    if round_ := plan.next_round(group):
        total = np.zeros(6)
        for responses in itertools.product(range(6), repeat=round_.size):
            new = [row("a", len(rows) + n, each < 3, is_later=rounds > 0) for n, each in enumerate(responses)]
            for each, response in zip(new, responses, strict=True):
                each.response_len, each.score, each.reward = response, scores[response], scores[response]
            total += probabilities[list(responses)].prod() * graded_gradient(
                plan, train_rows, (*rows, *new), rounds + 1
            )
        return total
    shifts, weights = math.lcm(*Counter(row.correct for row in rows).values()), np.zeros(len(rows))
    for shift in range(shifts):
        minibatches.split_whole_groups(rows, [1], train_rows, Rotation(shift))
        weights += [row.weight / shifts for row in rows]
    advantages = advantages_of(rows, OmegaConf.create({"adv_estimator": "maxrl"}), ExpertSettings())
    return (weights * advantages) @ (np.eye(6) - probabilities)[[row.response_len for row in rows]]


def test_with_graded_scores_growth_and_the_draw_do_not_turn_the_gradient():
    """It is a positive sum of those of the pass rate, the right answers' mean score and the wrong answers'."""
    (probabilities, scores), is_right = GRADED, np.arange(6) < 3
    objectives = [is_right] + [
        kind * (scores - np.average(scores, weights=probabilities * kind)) for kind in (is_right, ~is_right)
    ]
    gradients = np.array([(probabilities * values) @ (np.eye(6) - probabilities) for values in objectives]).T

    def parts(plan_class, train_rows):
        gradient = graded_gradient(plan_class(Settings(grow=GrowSettings(max_n=4, factor=2)), 2), train_rows)
        sizes = np.linalg.lstsq(gradients, gradient)[0]
        return sizes, np.linalg.norm(gradients @ sizes - gradient) / np.linalg.norm(gradient)

    (drawn, left_over), (whole, _) = parts(AdaptivePlan, 1), parts(AdaptivePlan, None)
    assert left_over < 1e-6
    assert min(drawn) > 0
    assert drawn == pytest.approx(whole, rel=1e-9)
    assert parts(PeekingPlan, 1)[1] > 1e-3
