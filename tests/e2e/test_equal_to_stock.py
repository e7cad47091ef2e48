"""The plugin against stock verl, on the same seeded rollouts of a user's two-turn agent loop."""

import shutil

import pytest

from support.oracle import PLAIN_SGD, flat, model_after

pytestmark = pytest.mark.e2e

COMMON = (
    *PLAIN_SGD,
    "actor_rollout_ref.actor.optim.lr=0.1",
    "actor_rollout_ref.rollout.agent.default_agent_loop=two_turns",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "actor_rollout_ref.actor.use_kl_loss=true",
    "actor_rollout_ref.actor.entropy_coeff=0.01",
    "algorithm.rollout_correction.rollout_is=token",
    "actor_rollout_ref.rollout.val_kwargs.temperature=1",
    "trainer.test_freq=2",
)
GRPO = (*COMMON, "algorithm.adv_estimator=grpo")
# Time and memory, and means over micro-batches, which depend on the order of the rows.
MAY_DIFFER = ("timing_", "perf/", "actor/perf/", "actor/ppo_kl", "actor/pg_clipfrac")
MAY_DIFFER += ("rollout_corr/rollout_rs_token_k2_std",)  # see docs/metrics.md


def assert_equal_runs(plugin, stock):
    for step in (1, 2):
        assert stock.metrics[step].keys() <= plugin.metrics[step].keys() | {"timing_s/dump_rollout_generations"}
        expected = {name: value for name, value in stock.metrics[step].items() if not name.startswith(MAY_DIFFER)}
        assert len(expected) > 70
        assert {name: plugin.metrics[step][name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=2e-5)
    start, ours, theirs = flat(model_after(stock, 0)), flat(model_after(plugin, 2)), flat(model_after(stock, 2))
    assert (ours - theirs).norm() < 1e-4 * (theirs - start).norm()


@pytest.fixture(scope="module")
def stock(launch, tmp_path_factory):
    return launch(tmp_path_factory.mktemp("stock"), None, *GRPO)


def test_metrics_and_weights_equal_stock(launch, stock, tmp_path):
    assert_equal_runs(launch(tmp_path, "plugin", *GRPO), stock)


@pytest.mark.slow
def test_equal_with_rejection_normalised_weights_and_kl_in_the_reward(launch, tmp_path):
    settings = (
        *COMMON,
        "algorithm.adv_estimator=reinforce_plus_plus_baseline",
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.kl_coef=0.5",
        "algorithm.rollout_correction.rollout_is=sequence",
        "algorithm.rollout_correction.rollout_is_batch_normalize=true",
        "algorithm.rollout_correction.rollout_rs=token_k2",
        "algorithm.rollout_correction.rollout_rs_threshold=0.4",
    )
    plugin, stock = launch(tmp_path / "plugin", "plugin", *settings), launch(tmp_path / "stock", None, *settings)
    assert 0 < stock.metrics[1]["rollout_corr/rollout_rs_masked_fraction"] < 1
    assert_equal_runs(plugin, stock)


@pytest.mark.slow
def test_a_token_level_estimator_takes_the_stock_path_and_says_so(launch, tmp_path):
    settings = (*COMMON, "algorithm.adv_estimator=reinforce_plus_plus")
    plugin = launch(tmp_path / "plugin", "plugin", *settings)
    assert "algorithm.adv_estimator=reinforce_plus_plus uses verl's own stages" in plugin.log
    assert_equal_runs(plugin, launch(tmp_path / "stock", None, *settings))


@pytest.mark.slow
def test_a_stock_checkpoint_resumes_with_resets_and_experts(launch, stock, tmp_path):
    shutil.copytree(stock.folder / "global_step_2", tmp_path / "global_step_2")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("")  # as a kill while verl writes it leaves it
    resumed = ("trainer.total_training_steps=4", "brorl.reference_reset_every=3", "brorl.expert.key=target")
    run = launch(tmp_path, "plugin", *GRPO, *resumed)
    assert sorted(run.metrics) == [3, 4]
    assert run.metrics[3]["actor/kl_loss"] > 1e-7
    assert run.metrics[4]["actor/kl_loss"] < 1e-7
    assert run.metrics[4]["brorl/expert/used"] == 4
    assert not {row["input"] for row in run.rows(3)} & {row["input"] for row in stock.rows(1) + stock.rows(2)}
