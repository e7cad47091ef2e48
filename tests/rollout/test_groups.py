"""The bookkeeping of groups and rounds, with no Ray and no worker."""

import threading

import pytest

from verl_brorl.config.settings import ExpertSettings, Settings
from verl_brorl.errors import UsageError
from verl_brorl.methods import PLANS, GroupPlan, Round
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import Outcome, Row


class Doubling(GroupPlan):
    """Until a rollout is right. An expert joins the third round, which is the last."""

    def next_round(self, group):
        if group.rounds == 3 or any(row.correct for row in group.outcome.rollouts):
            return None
        return Round(group.size or group.n, experts=int(group.rounds == 2))


class Run:
    def __init__(self, plan="default", n=100):
        self.jobs, self.published = [], []
        self.tracker = GroupTracker(Settings(plan=plan, expert=ExpertSettings(key="target")), n, 3, self.jobs.extend)

    def open(self, *uids, **columns):
        self.tracker.open({"uid": uid, "raw_prompt": [uid], "global_steps": 1, "target": "t"} | columns for uid in uids)

    def finish(self, job, correct=False):
        self.jobs.remove(job)
        rows = [Row(job.uid, number, 0, 1, 1, 1, 2, 1, 0, 0, correct=correct) for number in job.rollouts]
        self.tracker.record(WorkerReport([(job.uid, Outcome(rows))], {job.uid: len(rows)}), self.publish)

    def publish(self, groups):
        assert not any(group.done for group in groups)
        self.published += [group.uid for group in groups]


@pytest.fixture(autouse=True)
def doubling(monkeypatch):
    monkeypatch.setitem(PLANS, "doubling", Doubling)


def test_the_default_plan_has_one_round_whose_first_job_holds_the_expert():
    (run := Run()).open("a")
    assert [(job.rollouts, job.expert_places, job.expert_cell) for job in run.jobs] == [
        (range(50), 1, "t"),
        (range(50, 100), 0, None),
    ]
    run.finish(run.jobs[1])
    assert not run.published
    run.finish(run.jobs[0])
    assert (run.published, run.jobs, run.tracker.groups["a"].done, run.tracker.groups["a"].generated) == (
        ["a"],
        [],
        True,
        100,
    )


def test_a_group_starts_its_next_round_when_its_own_has_ended_and_numbers_on():
    (run := Run("doubling")).open("slow", "hard", "easy")
    started = []
    while jobs := [job for job in run.jobs if job.uid != "slow"]:
        started += [jobs[-1]] * (jobs[-1].uid == "hard")
        run.finish(jobs[-1], correct=jobs[-1].uid == "easy")
    assert run.published == ["easy", "hard"]
    assert [(group.rounds, group.size) for group in run.tracker.groups.values()] == [(1, 100), (3, 400), (1, 100)]
    assert sorted(row.number for row in run.tracker.groups["hard"].outcome.rows) == list(range(400))
    assert [job.rollouts[0] for job in started if job.expert_places] == [200]


def test_a_cancelled_group_gets_no_further_round():
    (run := Run("doubling", n=2)).open("a")
    assert run.tracker.cancel(run.tracker.groups.values()) == ["a"]
    run.finish(run.jobs[0])
    assert (run.published, run.jobs, run.tracker.cancel(run.tracker.groups.values())) == (["a"], [], [])


def test_validation_has_one_round_and_no_expert_under_any_plan():
    (run := Run("doubling")).open("a", validate=True)
    assert [(job.rollouts, job.expert_places) for job in run.jobs] == [(range(3), 0)]
    run.finish(run.jobs[0])
    assert run.published == ["a"]


@pytest.mark.parametrize("first", [None, Round(0), Round(2, experts=3), Round(2, experts=-1)])
def test_a_round_that_could_never_end_is_refused(monkeypatch, first):
    monkeypatch.setattr(Doubling, "next_round", lambda self, group: first)
    with pytest.raises(UsageError, match=r"brorl\.plan=doubling"):
        Run("doubling").open("a")


def test_an_error_of_the_other_thread_ends_the_wait():
    tracker = Run().tracker
    threading.Timer(0.05, tracker.fail, [KeyError("lost")]).start()
    with pytest.raises(KeyError, match="lost"):
        tracker.wait(timeout_s=60)
