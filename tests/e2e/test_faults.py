"""Each fault, through main_ppo: it costs its row or stops the run with its cause, and never hangs."""

import re
from statistics import fmean

import pytest

from support import tiny
from support.launcher import read_lines
from support.oracle import PLAIN_SGD, Method

pytestmark = pytest.mark.e2e


def with_fault(number, fault=None, gold=None):
    row = tiny.problem(number, extra_info={"index": number, "fault": fault or ""})
    row["reward_model"]["ground_truth"] = row["reward_model"]["ground_truth"] if gold is None else gold
    return row


def in_order(folder, rows):
    return f"data.train_files={tiny.save_rows(folder / 'train.parquet', rows)}", "data.shuffle=false"


@pytest.fixture(scope="module")
def run(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    rows = [with_fault(900), with_fault(910), with_fault(1), with_fault(2)]
    rows += [with_fault(3, "raise"), with_fault(4, "nan"), with_fault(5, "hang"), with_fault(6, "spin")]
    # More hung calls than a reward actor runs at once on a small machine.
    rows += [with_fault(number, "hang") for number in range(10, 18)]
    return launch(
        folder,
        "grpo",
        *PLAIN_SGD,
        *in_order(folder, rows),
        "actor_rollout_ref.rollout.name=faulty",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "brorl.rollout.reward_timeout_s=3",
        "brorl.rollout.max_in_flight=12",
        "brorl.rollout.retries=3",
        "trainer.total_training_steps=4",
    )


def test_failed_requests_are_aborted_and_retried_under_new_ids(run):
    events = read_lines(run.folder / "server.jsonl")
    requests = [event for event in events if "id" in event]
    assert len({event["id"] for event in requests}) == len(requests)
    assert {event["aborted"] for event in events if "aborted" in event} == {e["id"] for e in requests if e["fails"]}
    assert run.metrics[1]["brorl/rollout/retries"] == 8 * 3 + 3
    assert run.metrics[1]["brorl/lost/request"] == 8
    assert {group[0]["input"]: len(group) for group in run.groups(1)} == {"910+1?": 8, "1+1?": 8, "2+1?": 8}


def test_requests_in_flight_reach_their_bound_and_keep_to_it(run):
    assert max(event.get("running", 0) for event in read_lines(run.folder / "server.jsonl")) == 12


def test_a_faulty_reward_costs_its_row_only(run):
    lost = {kind: run.metrics[2][f"brorl/lost/reward_{kind}"] for kind in ("error", "not_finite", "timeout")}
    assert lost == {"error": 1, "not_finite": 1, "timeout": 2}
    assert run.metrics[2]["brorl/lost/share"] == 4 / 32
    assert [len(group) for group in run.groups(2)] == [7] * 4


def test_lost_rows_leave_the_baseline(run):
    for group in run.groups(2):
        baseline = fmean(row["score"] for row in group)
        assert [row["advantage"] for row in group] == pytest.approx(
            [row["score"] - baseline for row in group], abs=1e-6
        )
    assert Method(clip=(0.8, 1.2)).error(run, 2) < 1e-4


def test_hung_calls_take_no_capacity_from_later_ones(run):
    assert [run.metrics[step]["brorl/lost/reward_timeout"] for step in (3, 4)] == [4, 4]


def test_a_long_step_shows_progress(run):
    assert re.search(r"step \d: \d+ of 32 rollouts, [\d,]+ tokens/s, \d+% right so far, [1-9]\d* wait for", run.log)
    assert run.metrics[3]["brorl/reward_s/max"] > 1
    lines = re.findall(r"step (\d) of 4: ([\d.]+)% right; 0:\d\d:\d\d \(rollouts \d+%", run.log)
    assert lines == [(str(step), f"{100 * run.metrics[step]['brorl/rollout/accuracy']:.1f}") for step in (1, 2, 3, 4)]


def test_dynamic_sampling_keeps_the_first_groups_and_does_not_wait_for_the_rest(launch, tmp_path):
    """The first kept group finishes last of those kept. Prompts from 920 on would never finish."""
    rows = [with_fault(1, "hang"), *(with_fault(number, gold="never") for number in (2, 3, 4))]
    rows += [with_fault(number) for number in (5, 6, 7, *range(920, 930))] + [with_fault(921)] * 20
    settings = ("actor_rollout_ref.rollout.name=faulty", "actor_rollout_ref.rollout.n=32")
    settings += ("brorl.rollout.reward_timeout_s=3", "trainer.total_training_steps=1")
    run = launch(tmp_path, "brorl", *in_order(tmp_path, rows), *settings)
    assert [group[0]["input"] for group in run.groups(1)] == ["1+1?", "5+1?", "6+1?", "7+1?"]
    assert run.metrics[1]["brorl/sampling/cancelled"] > 0


@pytest.mark.slow
def test_a_reward_that_freezes_or_crashes_its_process_costs_its_row_only(launch, tmp_path):
    rows = [with_fault(1, "freeze"), *map(with_fault, (2, 3, 4, 5, 6, 7)), with_fault(8, "crash")]
    run = launch(tmp_path, "grpo", *in_order(tmp_path, rows), "brorl.rollout.reward_timeout_s=2")
    assert [[len(group) for group in run.groups(step)] for step in (1, 2)] == [[7, 8, 8, 8], [8, 8, 8, 7]]


@pytest.mark.slow
def test_a_reward_process_is_replaced_before_its_blocked_threads_pile_up(launch, tmp_path):
    rows = [with_fault(number, "hang") for number in range(48)]
    settings = ("data.train_batch_size=24", "brorl.rollout.reward_timeout_s=1")
    run = launch(tmp_path, "grpo", *in_order(tmp_path, rows), *settings)
    assert "Replacing a reward process" in run.log
    assert [[len(group) for group in run.groups(step)] for step in (1, 2)] == [[7] * 24] * 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_too_many_lost_rows_stop_the_run_with_the_first_cause(launch, tmp_path, mode):
    rows = [with_fault(number, "always" if number % 2 else None) for number in range(16)]
    run = launch(tmp_path, "grpo", *in_order(tmp_path, rows), f"brorl.mode={mode}", fails=True)
    assert "brorl.rollout.max_lost_share=0.25" in run.log
    assert "the test reward broke" in run.log.rpartition("The first cause")[2]


@pytest.mark.slow
def test_a_dead_worker_is_an_error(launch, tmp_path):
    run = launch(tmp_path, "grpo", "actor_rollout_ref.rollout.agent.default_agent_loop=dies", fails=True)
    assert "To resume" not in run.log
    assert "A rollout worker died" in run.log


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_dynamic_sampling_that_finds_nothing_stops(launch, tmp_path, mode):
    rows = [with_fault(number, gold="never" if number % 3 else "") for number in range(12)]
    settings = (f"brorl.mode={mode}", "brorl.rollout.max_prompts_factor=3")
    run = launch(tmp_path, "brorl", *in_order(tmp_path, rows), *settings, fails=True)
    assert "brorl.rollout.max_prompts_factor=3" in run.log
    counts = "4 groups were all right and 8 all wrong" if mode == "sync" else r"\d+ groups were all right and \d+ all"
    assert re.search(counts, run.log)
