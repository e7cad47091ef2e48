"""Prompts that come back at every step, and what a run with own successes or prefixes must show."""

import dataclasses

from support import adaptive, tiny
from support.adaptive import METHOD, N
from support.oracle import PLAIN_SGD, model_after, token_statistics

ACTOR = "actor_rollout_ref.actor"
TRACE = "555+1+2=3"
# tests/support/reward.py pays `first` for one response only, and `555...3` for a 3, 4 or 6 after that start.
PROMPTS = [("first", None)] * 3 + [("555...3", TRACE)] * 3 + [("1234567", "1234567"), ("", None)]
OWN = ("brorl.expert.own=true", "brorl.expert.ratio=mis")
PREFIX = ("brorl.expert.own=true", "brorl.expert.use=prefix")


def flags(folder, mode="sync"):
    rows = [
        tiny.problem(number, reward_model={"ground_truth": gold, "style": "rule"}, target=trace)
        for number, (gold, trace) in enumerate(PROMPTS)
    ]
    chosen = [*PLAIN_SGD, *adaptive.FLAGS, f"{ACTOR}.optim.lr={METHOD.rate}", f"{ACTOR}.ppo_mini_batch_size=4"]
    chosen += [f"data.train_files={tiny.save_rows(folder / 'train.parquet', rows)}", f"brorl.mode={mode}"]
    chosen += [f"trainer.total_training_steps={3 if mode == 'sync' else 4}", "brorl.grow.max_n=8"]
    if mode != "sync":
        chosen += ["algorithm.rollout_correction.rollout_is=null"]
    return chosen + ["actor_rollout_ref.rollout.nnodes=1"] * (mode == "separate_async")


def largest_error(run, method):
    """Over the steps of a synchronous run. By chance, one may have no group to learn from."""
    steps = [step for step, metrics in run.metrics.items() if metrics["brorl/trained/row_share"]]
    assert len(steps) >= 2
    return max(method.error(run, step, mini_batches=2, n=N) for step in steps)


def all_rows(run):
    return [(step, row) for step in sorted(run.metrics) for row in run.rows(step)]


def own_experts(run):
    """Each with the step that had last found it."""
    found, experts = {}, []
    for step in sorted(run.metrics):
        rows = [row for row in run.rows(step) if row["gts"] == "first" and row["correct"]]
        experts += [(step, row, found.get(row["input"])) for row in rows if row["is_expert"]]
        found |= {row["input"]: step for row in rows if not row["is_expert"]}
    return experts


def with_sampled_probabilities(run):
    """The oracle of a synchronous run, whose MIS takes an own success's probabilities from the model that wrote it."""
    teacher = {
        row["output"]: token_statistics(model_after(run, found - 1), row)[0].detach()
        for _, row, found in own_experts(run)
    }
    return dataclasses.replace(METHOD, ratio="mis", teacher=teacher)


def assert_own_successes(run):
    assert own_experts(run)
    for step, metrics in run.metrics.items():
        taught = [group for group in run.groups(step) if group[0]["gts"] == "first" and group[-1]["is_expert"]]
        assert all([row["correct"] for row in group] == [False] * N + [True] for group in taught)
        assert metrics["brorl/lost/share"] == 0
    assert sum(metrics.get("brorl/expert/own", 0) for metrics in run.metrics.values()) >= len(own_experts(run))


def assert_prefixes(run):
    prefixed = [row for _, row in all_rows(run) if row["prefix_len"]]
    assert {row["gts"] for row in prefixed} == {"first", "555...3"}  # the hopeless trace is its answer
    assert not any(row["is_expert"] for _, row in all_rows(run))
    assert any(row["weight"] and row["advantage"] > 0 for row in prefixed)
    for row in prefixed:
        is_own = row["gts"] == "first"
        trace = (run.folder / f"first_{row['input'][0]}").read_text() if is_own else TRACE
        assert row["prefix_len"] < len(trace)
        assert row["output"][: row["prefix_len"]] == trace[: row["prefix_len"]]
        assert len(row["output"]) <= 8
    assert all(metrics["brorl/lost/share"] == 0 for metrics in run.metrics.values())
