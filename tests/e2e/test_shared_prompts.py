"""`brorl.share_prompts` through main_ppo, against the oracle, which computes every row alone."""

import pandas as pd
import pytest

from support import adaptive
from support.adaptive import METHOD, MIXED, N, save_steps
from support.oracle import PLAIN_SGD, tokens_in
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.e2e

ACTOR, MODEL, ON = "actor_rollout_ref.actor", "actor_rollout_ref.model", "brorl.share_prompts=true"
FLAGS = (*PLAIN_SGD, *adaptive.FLAGS, f"{ACTOR}.optim.lr={METHOD.rate}", f"{ACTOR}.ppo_mini_batch_size=4")
TWO_STEPS_ON_TWO_RANKS = ("trainer.n_gpus_per_node=2", "trainer.total_training_steps=2")
FIXED_SIZES = (
    *(f"{ACTOR}.use_dynamic_bsz=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=3"),
    *(f"actor_rollout_ref.{role}.log_prob_micro_batch_size_per_gpu=4" for role in ("rollout", "ref")),
)


def with_long_prompts(path):
    """Three rows fit in 128 tokens only if they share their prompt."""
    flags = save_steps(path, MIXED, MIXED), "data.max_prompt_length=64"
    rows = pd.read_parquet(path)
    rows["prompt"] = [[{"role": "user", "content": "12 34" * 10 + each[0]["content"]}] for each in rows["prompt"]]
    rows.to_parquet(path)
    return flags


@pytest.mark.parametrize(
    "flags",
    [
        (
            f"{ACTOR}.strategy=fsdp",
            f"{MODEL}.enable_gradient_checkpointing=true",
            f"{ACTOR}.ppo_max_token_len_per_gpu=128",
        ),
        pytest.param((f"{ACTOR}.strategy=fsdp2", *FIXED_SIZES), marks=pytest.mark.slow),
    ],
    ids=["fsdp1", "fsdp2"],
)
def test_adaptive_with_experts_on_two_ranks(launch, tmp_path, flags):
    data = with_long_prompts(tmp_path / "train.parquet")
    run = launch(tmp_path, "adaptive", *FLAGS, *data, ON, *TWO_STEPS_ON_TWO_RANKS, *flags)
    assert run.log.count("share_prompts has passed its check") == 3
    for step, logged in read_history(tmp_path).steps.items():
        print(f"step {step}: {METHOD.error(run, step, mini_batches=2, n=N):.1e}")
        assert METHOD.error(run, step, mini_batches=2, n=N) < 1e-4
        drawn = [row for row in run.rows(step) if row["weight"]]
        most_saved = sum(len(row["input"]) - 1 for row in drawn) - sum(
            len(each) - 1 for each in {row["input"] for row in drawn}
        )
        assert len(logged.trained_tokens) == 3
        assert all(0 < tokens_in(drawn) - tokens <= most_saved for tokens in logged.trained_tokens.values())


@pytest.mark.slow
def test_the_first_micro_batch_shows_a_broken_mask(launch, tmp_path):
    libraries = f"{MODEL}.external_lib=[verl_brorl.cpu.engine,support.broken_sharing]"
    data = with_long_prompts(tmp_path / "train.parquet")
    run = launch(tmp_path, "adaptive", *FLAGS, *data, ON, *TWO_STEPS_ON_TWO_RANKS, libraries, fails=True)
    assert "On its first micro-batch, log-probabilities differ" in run.log
    assert not run.metrics


@pytest.mark.slow
def test_a_run_that_would_save_much_says_so_once(launch, tmp_path):
    run = launch(tmp_path, "adaptive", *FLAGS, *with_long_prompts(tmp_path / "train.parquet"))
    assert run.log.count("brorl.share_prompts=true would spare") == 1


@pytest.mark.slow
def test_a_sliding_window_is_refused_before_any_model_loads(launch, tmp_path):
    run = launch(tmp_path, "grpo", ON, f"+{MODEL}.override_config.sliding_window=8", fails=True)
    assert "sliding window of 8 tokens" in run.log
    assert "WorkerDict" not in run.log
