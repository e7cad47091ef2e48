"""PPO with a critic on the CPU back end, across a resume."""

import pytest
import torch
from transformers import AutoModelForTokenClassification

from support import tiny
from support.launcher import RESPONSE_LENGTH
from support.oracle import tokens_in
from verl_brorl.run_log import read_history

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

SAVED, LAST = 8, 10


def saved(run, step, part):
    folder = run.folder / f"global_step_{step}/critic"
    return [torch.load(file, weights_only=False) for file in sorted(folder.glob(f"{part}_world_size_*_rank_*.pt"))]


@torch.no_grad()
def mean_value(run, weights_step, rows):
    """What the saved critic, in plain transformers, makes of the states before these rows' response tokens."""
    critic = AutoModelForTokenClassification.from_pretrained(run.model, num_labels=1).eval()
    ranks = saved(run, weights_step, "model")
    critic.load_state_dict({name: torch.cat([rank[name]._local_tensor for rank in ranks]) for name in ranks[0]})
    tokenizer, values = tiny.make_tokenizer(), []
    for row in rows:
        prompt, response = (tokenizer.encode(row[part]) for part in ("input", "output"))
        response += [tokenizer.eos_token_id] * (len(response) < RESPONSE_LENGTH)
        values.append(critic(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1, 0])
    return torch.cat(values).mean().item()


def test_a_critic_learns_and_is_restored(launch, inputs, tmp_path):
    # Every response holds an empty gold, so every return is 1.
    rows = [tiny.problem(number, reward_model={"ground_truth": "", "style": "rule"}) for number in range(4 * LAST)]
    flags = (
        f"data.train_files={tiny.save_rows(tmp_path / 'train.parquet', rows)}",
        "algorithm.adv_estimator=gae",
        f"critic.model.path={inputs}/model",
        "critic.optim.lr=3e-3",
        "critic.ppo_epochs=2",
        "actor_rollout_ref.actor.ppo_epochs=3",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "actor_rollout_ref.actor.optim.lr=1e-3",
        "trainer.n_gpus_per_node=2",
        f"trainer.save_freq={SAVED}",
    )
    metrics = launch(tmp_path, "plugin", *flags, f"trainer.total_training_steps={SAVED}").metrics
    run = launch(tmp_path, "plugin", *flags, f"trainer.total_training_steps={LAST}")
    assert (sorted(metrics), sorted(run.metrics)) == ([*range(1, SAVED + 1)], [*range(SAVED + 1, LAST + 1)])
    metrics |= run.metrics

    assert all(values["brorl/lost/share"] == 0 < values["actor/grad_norm"] for values in metrics.values())
    assert metrics[LAST]["critic/returns/mean"] == pytest.approx(1, abs=1e-4)
    assert metrics[LAST]["critic/vf_loss"] < metrics[1]["critic/vf_loss"] / 5

    expected = mean_value(run, SAVED, run.rows(SAVED + 1))
    assert metrics[SAVED + 1]["critic/values/mean"] == pytest.approx(expected, abs=1e-5)
    updates = {int(state["step"]) for rank in saved(run, LAST, "optim") for state in rank["state"].values()}
    assert updates == {2 * 2 * LAST}

    tokens = tokens_in(run.rows(LAST))
    passes = {"old_log_probs": tokens, "values": tokens, "update": 3 * tokens, "critic_update": 2 * tokens}
    assert read_history(tmp_path).steps[LAST].trained_tokens == passes
