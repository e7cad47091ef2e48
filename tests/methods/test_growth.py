"""Growth: which prompts come back, within what budget, and that it leaves the gradient's direction alone."""

import functools
import itertools
import math
from collections import Counter

import numpy as np
import pytest
from omegaconf import OmegaConf

from verl_brorl.config.settings import ExpertSettings, GrowSettings, Settings
from verl_brorl.methods import ESTIMATORS, minibatches
from verl_brorl.methods.growth import Growth, divide_budget
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import TRAIN, Group, Outcome, TrainRow
from verl_brorl.training.driver.update import compute_row_advantages
from verl_brorl.training.state.retries import load_retries, save_retries

UNSOLVED = ExpertSettings(key="target", when="unsolved")


def row(uid, number, correct, **fields):
    return TrainRow(uid, number, 0, 1, 1, 1, 2, 1, 0, 0, correct=correct, reward=float(correct), **fields)


class Run:
    """A prompt's policy says from a rollout's number in its visit whether it is right, or None if it is lost."""

    def __init__(self, n=8, expert=None, batch=4, **grow):
        self.jobs, settings = [], Settings(grow=GrowSettings(**grow), expert=expert or ExpertSettings())
        self.tracker, self.batch, self.uids = GroupTracker(settings, n, 1, self.jobs.extend), batch, itertools.count()
        self.growth = self.tracker.growth

    def step(self, *policies, trace="t", rng=None):
        """Returns the retries, and then the new groups. `rng` shuffles the order in which they end."""
        prompt = {"raw_prompt": [], "global_steps": 1, "target": trace}
        self.tracker.open(self.growth.start_retries())
        self.tracker.open(prompt | {"uid": str(next(self.uids)), "policy": policy} for policy in policies)
        self.started, ended = sum(len(job.rollouts) for job in self.jobs), []
        while self.jobs:
            job = self.jobs.pop(rng.integers(len(self.jobs)) if rng else -1)
            self.tracker.record(WorkerReport([(job.uid, self._outcome(job))]), ended.extend)
        self.metrics = self.growth.plan_retries(ended, self.batch)
        return [self.tracker.groups.pop(uid) for uid in list(self.tracker.groups)]

    def _outcome(self, job):
        experts, outcome = job.expert_places * bool(job.expert_cell), Outcome()
        outcome.experts.update(used=experts)
        outcome.rows = [row(job.uid, n, True, is_expert=True, is_later=job.is_later) for n in job.rollouts[:experts]]
        for number in job.rollouts[experts:] if not job.experts_only else ():
            if (correct := job.prompt["policy"](self.tracker.groups[job.uid].earlier_rollouts + number)) is None:
                outcome.record_lost("request", "")
            else:
                outcome.rows.append(row(job.uid, number, correct, is_later=job.is_later))
                outcome.reward_info[outcome.rows[-1].key] = {"acc": float(correct)}
        return outcome


def right_at(first):
    return lambda number: number == first


NEVER = right_at(-1)


def sizes(groups):
    return [len(group.outcome.rows) for group in groups]


def test_a_prompt_comes_back_larger_until_it_is_solved_or_has_had_the_most():
    run = Run(max_n=300, budget=99)
    assert sizes(run.step(*map(right_at, (7, 8, 64)), NEVER)) == [8] * 4
    assert [sizes(run.step()) for _ in range(3)] == [[56] * 3, [236] * 2, []]
    assert run.growth.retries == {}


@pytest.mark.parametrize(("n", "max_n", "expected"), [(1, 9, [2, 3, 3]), (8, 12, [4, 0, 0]), (4, 9, [4, 0, 0])])
def test_a_retry_has_a_baseline_and_stays_within_the_most(n, max_n, expected):
    run = Run(n=n, max_n=max_n, factor=2, budget=99)
    run.step(NEVER)
    assert [sum(sizes(run.step())) for _ in range(3)] == expected


def test_those_with_the_fewest_rollouts_come_first_and_the_rest_are_let_go():
    run = Run(max_n=512, budget=0.5)
    run.step(NEVER)
    assert sizes(run.step(NEVER)) == [16, 8]
    assert [group.earlier_rollouts for group in run.step(NEVER, NEVER, NEVER)] == [8, 24, 0, 0, 0]
    assert run.metrics["brorl/grow/let_go"] == 3
    assert [group.dataset_row["policy"] for group in run.step()] == [NEVER] * 2
    assert run.metrics["brorl/grow/cap"] == 16


def test_the_smallest_budget_affords_one_retry():
    run = Run(max_n=512, budget=0.01)
    run.step(NEVER, NEVER)
    assert sizes(run.step()) == [8]


@pytest.mark.parametrize("seed", range(50))
def test_the_budget_is_shared_as_if_dealt_one_rollout_at_a_time(seed):
    rng = np.random.default_rng(seed)
    limits, budget = rng.integers(2, 60, rng.integers(12)).tolist(), int(rng.integers(200))
    dealt = [min(8, limit) for limit in limits]
    while sum(dealt) > budget:
        dealt.pop()
    while sum(dealt) < budget and (open_ := [index for index, size in enumerate(dealt) if size < limits[index]]):
        dealt[min(open_, key=dealt.__getitem__)] += 1
    found = divide_budget(limits, 8, budget)
    assert sorted(found) == sorted(dealt)
    assert all(min(8, limit) <= size <= limit for size, limit in zip(found, limits, strict=False))


@pytest.mark.parametrize("budget", [0.25, 1, 3])
def test_a_hard_step_after_easy_ones_spends_its_budget_exactly_and_starts_all_at_once(budget):
    run = Run(max_n=512, budget=budget, batch=32)
    for policy in [right_at(0)] * 3 + [NEVER]:
        run.step(*[policy] * 32)
    for _ in range(3):
        assert sum(sizes(run.step(*[NEVER] * 32))) == run.started == 256 * (1 + budget)
        assert run.metrics["brorl/grow/extra_share"] == budget


@pytest.mark.parametrize("seed", range(10))
def test_retries_follow_from_rewards_alone_in_whatever_order_the_groups_end(seed):
    rng = np.random.default_rng(seed)
    steps = [list(map(right_at, rng.choice([0, 5, 9, 20, 70, -1], size=12))) for _ in range(4)]
    found = set()
    for _ in range(4):
        run = Run(max_n=256, factor=2 + seed % 3, budget=[0.25, 1, 3][seed // 4], batch=12)
        groups = [group for policies in steps for group in run.step(*policies, rng=rng)]
        found.add(tuple((group.dataset_row["policy"], group.size) for group in groups))
    assert len(found) == 1


def test_a_prompt_that_loses_most_of_its_rollouts_does_not_come_back():
    run = Run(max_n=512, budget=99)
    run.step(lambda n: None, lambda n: False if n < 8 else None, lambda n: None if n < 3 else False)
    assert [[group.size for group in run.step()] for _ in range(2)] == [[56, 56], [448]]


@pytest.mark.parametrize(
    ("max_n", "trace", "size", "retries"),
    [(64, "t", 9, []), (None, "t", 9, []), (64, None, 8, [56]), (None, None, 8, [])],
)
def test_an_expert_joins_a_failed_group_at_once_and_only_without_one_its_prompt_comes_back(max_n, trace, size, retries):
    run = Run(expert=UNSOLVED, max_n=max_n, budget=9)
    assert (sizes(run.step(right_at(7), NEVER, trace=trace)), sizes(run.step())) == ([8, size], retries)


def test_an_expert_in_every_group_does_not_stop_growth_and_the_retry_has_none():
    run = Run(expert=ExpertSettings(key="target"), max_n=16)
    groups = run.step(NEVER) + run.step()
    assert [(group.size, sum(row.is_expert for row in group.outcome.rows)) for group in groups] == [(8, 1), (8, 0)]


def test_metrics_of_accuracy_come_from_new_prompts_and_those_of_cost_from_all():
    run = Run(max_n=64, budget=9)
    run.step(lambda n: n >= 8, NEVER)
    groups = run.step(lambda n: n < 2, NEVER, NEVER, lambda n: True)
    metrics = group_metrics.report(groups, 8, with_experts=False, scored=True).metrics
    assert metrics["brorl/rollout/accuracy"] == metrics["brorl/reward/acc"] == 10 / 32
    assert [metrics[f"brorl/groups/{kind}"] for kind in ("all_wrong", "mixed", "all_right")] == [0.5, 0.25, 0.25]
    assert metrics["brorl/rollout/count"] == metrics["brorl/rollout/generated_tokens"] == 144
    expected = {"retried": 2, "cap": 64, "extra_share": 3.5, "rescued": 0.25, "let_go": 0}
    assert run.metrics == {f"brorl/grow/{name}": value for name, value in expected.items()}


@pytest.mark.parametrize(
    ("restores_queue", "keeps_waiting", "started", "waiting"),
    [(True, True, 1, 1), (True, False, 1, 0), (False, True, 0, 2), (False, False, 0, 0)],
)
def test_a_checkpoint_holds_the_retries(tmp_path, restores_queue, keeps_waiting, started, waiting):
    run = Run(max_n=512, budget=99)
    run.step(NEVER)
    run.growth.start_retries()
    run.step(right_at(9))
    assert load_retries(tmp_path, True, True) == {}
    save_retries(tmp_path, run.growth.retries)
    resumed = Run(max_n=512)
    resumed.growth.retries = load_retries(tmp_path, restores_queue, keeps_waiting)
    assert sizes(groups := resumed.step()) == [56] * waiting
    assert sum(row.correct for group in groups for row in group.outcome.rows) == min(waiting, 1)
    assert sum(retry.has_started for retry in resumed.growth.retries.values()) == started


# Toy policies: softmaxes over a few responses, with their scores. The first half are right.
PLAIN = (0.05, 0.15, 0.5, 0.3), (1, 1, 0, 0)
GRADED = (0.02, 0.05, 0.08, 0.4, 0.3, 0.15), (1.4, 1.0, 1.1, 0.5, -1.0, 0.1)


class Rotation:
    """Over all shifts, each rollout is drawn equally often, as under a uniform permutation."""

    def __init__(self, shift):
        self.permutation = lambda values: np.array(values[shift % len(values) :] + values[: shift % len(values)])


def all_groups(policy, grow, size=2, earlier=0):
    """Each group that a visit can have, with its chance. A row's response is in its `response_len`."""
    (probabilities, scores), retries = policy, Counter()
    for responses in itertools.product(range(len(scores)), repeat=size):
        rows = [row("a", n, each < len(scores) / 2, is_later=earlier > 0) for n, each in enumerate(responses)]
        for each, response in zip(rows, responses, strict=True):
            each.response_len, each.score, each.reward = response, scores[response], scores[response]
        yield rows, (chance := math.prod(probabilities[each] for each in responses))
        growth = Growth(grow, 2)
        growth.plan_retries([Group("a", TRAIN, 2, "", "", Outcome(rows), 1, size, earlier_rollouts=earlier)], 1)
        retries.update({(each.size, each.earlier_rollouts): chance for each in growth.retries.values()})
    for retry, chance in retries.items():
        yield from ((rows, chance * each) for rows, each in all_groups(policy, grow, *retry))


@functools.cache
def enumerated(policy, max_n, train_rows):
    """Each group with its chance, and with its rows' weights as means over all draws."""
    found = []
    for rows, chance in all_groups(policy, GrowSettings(max_n=max_n, factor=2, budget=9)):
        shifts, weights = math.lcm(*Counter(row.correct for row in rows).values()), np.zeros(len(rows))
        for shift in range(shifts):
            minibatches.split_whole_groups(rows, 2, [1], train_rows, Rotation(shift))
            weights += [row.weight / shifts for row in rows]
        found.append((rows, chance, weights))
    return found


def expected_gradient(policy, groups, estimator):
    algorithm = OmegaConf.create({"adv_estimator": estimator, "norm_adv_by_std_in_grpo": True, "pass_at_k": 1})
    score_functions = np.eye(len(policy[0])) - policy[0]
    return sum(
        chance
        * (weights * compute_row_advantages(rows, algorithm, ExpertSettings()))
        @ score_functions[[row.response_len for row in rows]]
        for rows, chance, weights in groups
    )


def cosine_with_grad_p(groups, estimator):
    expected, grad_p = expected_gradient(PLAIN, groups, estimator), np.multiply(*PLAIN) @ (np.eye(4) - PLAIN[0])
    return expected @ grad_p / np.linalg.norm(expected) / np.linalg.norm(grad_p)


@pytest.mark.parametrize("estimator", [name for name, estimator in ESTIMATORS.items() if not estimator.reads_tokens])
def test_a_visits_expected_gradient_is_a_positive_multiple_of_grad_p(estimator):
    groups = enumerated(PLAIN, 8, 1)
    assert sum(chance for _, chance, _ in groups) == pytest.approx(1 + 0.8**2 + 0.8**4)  # of 2, 2 and 4 rollouts
    assert cosine_with_grad_p(groups, estimator) == pytest.approx(1, abs=1e-10)


def test_the_enumeration_notices_a_rule_that_reads_more_than_rewards():
    """It drops a retry that holds one particular wrong response, as a limit on time would."""
    groups = [each for each in enumerated(PLAIN, 8, 1) if not any(r.is_later and r.response_len == 3 for r in each[0])]
    assert cosine_with_grad_p(groups, "maxrl") < 0.999


def test_with_graded_scores_growth_and_the_draw_do_not_turn_the_gradient():
    """It is a positive sum of those of the pass rate, the right answers' mean score and the wrong answers'."""
    (probabilities, scores), is_right = np.array(GRADED), np.arange(6) < 3
    objectives = [is_right] + [
        kind * (scores - np.average(scores, weights=probabilities * kind)) for kind in (is_right, ~is_right)
    ]
    gradients = np.array([(probabilities * values) @ (np.eye(6) - probabilities) for values in objectives]).T

    def parts(groups):
        gradient = expected_gradient(GRADED, groups, "maxrl")
        sizes = np.linalg.lstsq(gradients, gradient)[0]
        return sizes, np.linalg.norm(gradients @ sizes - gradient) / np.linalg.norm(gradient)

    (drawn, left_over), (whole, _) = parts(groups := enumerated(GRADED, 7, 1)), parts(enumerated(GRADED, 7, None))
    assert {len(rows) for rows, _, _ in groups} == {2, 3}
    assert left_over < 1e-6
    assert min(drawn) > 0
    assert drawn == pytest.approx(whole, rel=1e-9)
    assert parts([each for each in groups if not any(r.is_later and r.response_len == 3 for r in each[0])])[1] > 1e-3
