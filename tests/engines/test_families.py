"""A twin of DeepSeek-R1-Distill-Qwen, with its whole vocabulary, on public problems through the real vLLM."""

import dataclasses

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from support.engines import NO_CPU_PREFLIGHT, VLLM
from support.families import PUBLIC_DATA, save_family_twin

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

PROBLEMS = PUBLIC_DATA / "deepscaler_sub_verl.parquet"


@pytest.fixture(scope="module")
def r1_inputs(tmp_path_factory):
    if not PROBLEMS.exists():
        pytest.skip(f"{PROBLEMS.name} is not in {PUBLIC_DATA}")
    folder, rows = tmp_path_factory.mktemp("r1"), pd.read_parquet(PROBLEMS)
    # verl has vLLM sample only the ids that the tokenizer has, so it must be of about the model's size.
    save_family_twin("r1_distill", folder / "model", fillers=151_660)
    # The file has no traces, and a random model solves nothing.
    rows["target"] = [f"<think>\nSo.</think>\\boxed{{{gold['ground_truth']}}}" for gold in rows.reward_model]
    rows.to_parquet(folder / "train.parquet")
    rows[rows.prompt.map(lambda turns: len(turns[0]["content"]) < 110)][:2].to_parquet(folder / "val.parquet")
    return folder


@pytest.mark.parametrize(
    ("recipe", "flags", "rollouts"),
    [("adaptive", ["brorl.expert.key=target", "brorl.grow.max_n=8"], 16), ("rl_plus", [], 12)],
)
def test_a_recipe_trains_an_r1_distill(launch, r1_inputs, tmp_path, recipe, flags, rollouts):
    run = dataclasses.replace(launch, inputs=r1_inputs)(
        tmp_path,
        recipe,
        *(NO_CPU_PREFLIGHT, *VLLM, *flags),
        *("actor_rollout_ref.rollout.n=4", "actor_rollout_ref.rollout.max_model_len=512"),
        *("data.max_prompt_length=144", "data.filter_overlong_prompts=true", "data.max_response_length=40"),
        *("actor_rollout_ref.actor.ppo_max_token_len_per_gpu=512", "actor_rollout_ref.actor.optim.lr=1e-3"),
        "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=48",  # for the embedding
        "reward.custom_reward_function.path=pkg://verl_brorl.rewards",
        "actor_rollout_ref.rollout.calculate_log_probs=true",
        *("trainer.save_freq=2", "trainer.test_freq=2", "actor_rollout_ref.rollout.val_kwargs.n=2"),
    )
    assert sorted(run.metrics) == [1, 2]
    for metrics in run.metrics.values():
        assert (metrics["brorl/lost/share"], metrics["brorl/expert/used"]) == (0, 4)
        assert metrics["brorl/rollout/count"] >= rollouts
        assert metrics["actor/grad_norm"] > 0
        assert metrics["training/rollout_probs_diff_max"] < 1e-8  # of probabilities near 1e-5
    assert run.metrics[2]["val-aux/lost_rollouts"] == 0
    for row in run.rows(1):
        assert row["input"].endswith("<think>\n")
        assert not row["is_expert"] or row["output"].startswith("So.</think>")
    before = load_file(run.model / "model.safetensors")["lm_head.weight"]
    after = torch.load(tmp_path / "global_step_2/actor/model_world_size_1_rank_0.pt", weights_only=False)
    assert (after["lm_head.weight"]._local_tensor - before).abs().max() > 1e-4
