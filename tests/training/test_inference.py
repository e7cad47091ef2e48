"""The passes that ranks run by themselves, and the fields that they derive, against verl on the whole batch."""

import numpy as np
import pytest
import torch
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.utils import tensordict_utils as tu

from support.driver import make_trainer, memory_queue, train_step
from verl_brorl.training import store
from verl_brorl.training.ranks import passes
from verl_brorl.training.ranks.inputs import build_update_batch

CORRECTION = "algorithm.rollout_correction"


def log_probs_of(ids):
    return -0.1 * ids.float()


def model(data):
    """The log-probability of a token follows from its id."""
    sequences = [log_probs_of(ids.roll(-1)) for ids in data["input_ids"].unbind()]
    outputs = torch.nested.as_nested_tensor(sequences, layout=torch.jagged)
    return tu.get_tensordict({"log_probs": outputs, "entropy": -outputs})


class Workers:
    world_size = 3

    def _query_dispatch_info(self, role):
        return [0, 1, 2]

    def run_actor_pass(self, work):
        return [share.run(model) for share in work.split(3)]

    run_reference_pass = run_actor_pass

    def update_actor(self, work):
        inputs = [fields for share in work.split(3) for fields in by_row(build_update_batch(share))]
        self.inputs = {row.key: fields for row, fields in zip(work.rows, inputs, strict=True)}
        return {"metrics": {"mfu": 0.0}}


def by_row(data):
    columns = {name: column.unbind() for name, column in data.items() if isinstance(column, torch.Tensor)}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def fill(queue):
    """Four groups of five, each led by an expert. A tool wrote some tokens of each rollout."""
    rng, rows = np.random.default_rng(0), []
    for number in range(20):
        response, is_expert = rng.integers(1, 9, rng.integers(3, 12)).tolist(), number % 5 == 0
        rows.append(queue.add(f"g{number // 5}_{number % 5}_0", [7, 8], response, rng.random(), is_expert))
        stored = queue.rows[rows[-1].key]
        stored["rollout_log_probs"] = log_probs_of(torch.tensor(response)) * float(rng.uniform(0.3, 2))
        if not is_expert:
            stored["loss_mask"], rows[-1].loss_tokens = (torch.arange(len(response)) != 1).long(), len(response) - 1
    return rows


def step(recipe_with, queue, *flags):
    config = recipe_with("brorl_plus", "data.train_batch_size=4", "actor_rollout_ref.rollout.n=5", *flags)
    workers, metrics = Workers(), {}
    return train_step(make_trainer(config, workers), fill(queue), metrics=metrics), workers.inputs, metrics


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_ranks_that_correct_their_own_rows_agree_with_verl_on_all_rows(recipe_with, monkeypatch, level):
    monkeypatch.setattr(passes, "ROWS_PER_CALL", 3)
    monkeypatch.setattr(store, "CHUNK_ROWS", 2)
    options = {"rollout_is": level, "rollout_is_threshold": 1.5, "rollout_is_batch_normalize": True}
    options |= {"rollout_rs": "token_k2", "rollout_rs_threshold": 0.1}
    with memory_queue() as queue:
        update, inputs, metrics = step(recipe_with, queue, *(f"{CORRECTION}.{k}={v}" for k, v in options.items()))
    rollouts = [row for row in update.sampled if not row.is_expert]
    stored = [queue.rows[row.key] for row in rollouts]
    weights, mask, expected = compute_rollout_correction_and_rejection_mask(
        store.pad([log_probs_of(fields["input_ids"][2:]) for fields in stored]),
        *(store.pad([fields[name] for fields in stored]) for name in ("rollout_log_probs", "loss_mask")),
        **options,
    )
    assert 0 < expected["rollout_corr/rollout_rs_masked_fraction"] < 1
    del expected["rollout_corr/rollout_rs_token_k2_std"]  # see docs/metrics.md
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    names = ("rollout_is_weights", "response_mask", "advantages")
    got = {name: store.pad([inputs[row.key][name] for row in rollouts]) for name in names}
    torch.testing.assert_close(got["rollout_is_weights"], weights.batch["rollout_is_weights"])
    torch.testing.assert_close(got["response_mask"], mask)
    torch.testing.assert_close(got["advantages"], mask * torch.tensor([[row.advantage] for row in rollouts]))
    assert [row.policy_tokens for row in rollouts] == mask.sum(-1).tolist()
    for row in update.trained:
        if not row.is_rollout:
            assert not inputs[row.key]["response_mask"].any()
            assert inputs[row.key]["advantages"].tolist() == pytest.approx([row.advantage] * row.response_len)


def test_a_correction_without_the_servers_log_probabilities_is_an_error(recipe_with):
    with memory_queue() as queue:
        rows = fill(queue)
        del queue.rows[rows[1].key]["rollout_log_probs"]
        config = recipe_with("brorl_plus", "data.train_batch_size=4", "actor_rollout_ref.rollout.n=5")
        with pytest.raises(RuntimeError, match="needs rollout_log_probs"):
            train_step(make_trainer(config, Workers()), rows)


def test_only_what_cannot_be_derived_is_stored(recipe_with):
    with memory_queue() as queue:
        update, inputs, _ = step(recipe_with, queue)
    for row in update.sampled:
        stored, given = queue.rows[row.key], inputs[row.key]
        assert sum(tensor.element_size() for tensor in stored.values()) == (24 if row.is_expert else 32)
        assert given["loss_mask"].tolist() == [row.is_expert or place != 1 for place in range(row.response_len)]
        assert given["prompts"].tolist() == [7, 8]
        assert given["position_ids"].tolist() == list(range(row.seq_len))
        torch.testing.assert_close(given["old_log_probs"], log_probs_of(given["responses"]))
        torch.testing.assert_close(given["ref_log_prob"], log_probs_of(given["responses"]))


def test_in_bypass_mode_the_servers_log_probabilities_are_the_old_ones(recipe_with):
    flags = ("brorl.expert.key=null", "brorl.expert.share=null", f"{CORRECTION}.bypass_mode=true")
    with memory_queue() as queue:
        update, inputs, _ = step(recipe_with, queue, *flags)
    for row in update.sampled:
        assert "old_log_probs" not in queue.rows[row.key]
        assert inputs[row.key]["old_log_probs"].equal(queue.rows[row.key]["rollout_log_probs"])


def calls_of(rows, micro_batch, group=1):
    """The size of each call, and of its micro-batches."""
    calls = []
    with memory_queue() as queue:
        stored = [queue.add(f"g_{number}_0", [1], [2], 0) for number in range(rows)]
        work = passes.ReferencePass(
            stored, [0], micro_batch_size=micro_batch, group=group, kl_penalty=None, old_field=""
        )
        work.run(lambda data: calls.append((len(data), tu.get(data, "micro_batch_size_per_gpu", 1))))
    return calls


@pytest.mark.parametrize("micro_batch", [None, 1, 24, 1000])
def test_calls_are_bounded_and_divisible(micro_batch):
    calls = calls_of(1100, micro_batch)
    assert sum(rows for rows, _ in calls) == 1100
    for rows, size in calls:
        assert rows % size == 0
        assert size <= (micro_batch or 1)
        assert rows <= max(passes.ROWS_PER_CALL, micro_batch or 0)


def test_a_large_pass_is_cut_into_whole_pipeline_groups():
    assert [rows for rows, _ in calls_of(640, 1, group=2)] == [214, 214, 212]
