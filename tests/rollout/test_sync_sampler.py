from types import SimpleNamespace

from verl_brorl.config.derived import load_settings
from verl_brorl.methods.growth import Retry
from verl_brorl.rollout import samplers
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import TRAIN, Outcome, Row


def test_a_dropped_group_is_freed_once_and_before_the_batch_is_full(recipe_with, monkeypatch):
    config = recipe_with("brorl", "actor_rollout_ref.rollout.n=2")
    jobs, events = [], []
    tracker = GroupTracker(load_settings(config), 2, 1, jobs.extend)

    def start_groups(count):
        uids = range(len(tracker.groups), len(tracker.groups) + count)
        tracker.open({"uid": f"g{uid}", "raw_prompt": [], "global_steps": 1} for uid in uids)

    def end_one_job(timeout_s):
        job = jobs.pop(0)
        values = [0, job.uid != "g0"]  # only the first group's rewards are equal
        rows = [Row(job.uid, n, 0, 1, 1, 1, 2, 1, 0, 0, filter_value=value) for n, value in enumerate(values)]
        events.append(f"{job.uid} ends")
        tracker.record(WorkerReport([(job.uid, Outcome(rows))]), lambda groups: None)

    monkeypatch.setattr(tracker, "wait", end_one_job)
    monkeypatch.setattr(samplers.tq, "kv_clear", lambda keys, partition_id: events.extend(keys))
    buffer = SimpleNamespace(refill_fn=start_groups)
    batch, _ = samplers.SyncSampler(config, tracker, buffer, lambda groups: None, lambda: None).sample(1, TRAIN, 1)
    assert events[:4] == ["g0 ends", "g0_0_0", "g0_1_0", "g1 ends"]
    assert (events.count("g0_0_0"), batch.keys, "g1_0_0" in events) == (1, ["g1_0_0", "g1_1_0"], False)


def test_retries_come_beside_a_full_batch_and_a_dropped_one_is_not_replaced(recipe_with, monkeypatch):
    config = recipe_with("brorl", "actor_rollout_ref.rollout.n=2", "brorl.grow.max_n=8")
    jobs, cleared, prompt = [], [], {"raw_prompt": [], "global_steps": 1}
    tracker = GroupTracker(load_settings(config), 2, 1, jobs.extend)
    tracker.growth.retries = {uid: Retry(prompt, earlier_rollouts=2, size=3) for uid in ("mixed", "failed")}
    tracker.open(tracker.growth.start_retries())

    def end_the_newest_job(timeout_s):
        job = jobs.pop()
        values = [job.uid != "failed" and n == 0 for n in job.rollouts]
        rows = [Row(job.uid, n, 0, 1, 1, 1, 2, 1, 0, 0, filter_value=value) for n, value in enumerate(values)]
        tracker.record(WorkerReport([(job.uid, Outcome(rows))]), lambda groups: None)

    monkeypatch.setattr(tracker, "wait", end_the_newest_job)
    monkeypatch.setattr(samplers.tq, "kv_clear", lambda keys, partition_id: cleared.extend(keys))
    buffer = SimpleNamespace(refill_fn=lambda count: tracker.open(prompt | {"uid": f"g{n}"} for n in range(count)))
    batch, _ = samplers.SyncSampler(config, tracker, buffer, lambda groups: None, lambda: None).sample(1, TRAIN, 1)
    assert batch.keys == ["g0_0_0", "g0_1_0", "mixed_0_0", "mixed_1_0", "mixed_2_0"]
    assert (cleared, tracker.groups) == (["failed_0_0", "failed_1_0", "failed_2_0", "g0", "mixed", "failed"], {})
