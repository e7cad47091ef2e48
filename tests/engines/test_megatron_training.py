"""The recipes through main_ppo, on Megatron with a virtual pipeline and on vLLM, both real."""

import dataclasses

import pytest

from support import adaptive
from support.engines import NO_CPU_PREFLIGHT, VLLM
from support.megatron_runs import ADAM_AS_SGD, MEGATRON, A, parallel
from support.oracle import Method

pytestmark = pytest.mark.e2e

N = 7
METHOD = Method(share=0.125, clip=(0.8, 1.28), kl=0.05, entropy=0.05, token_mean=True, subsampled=True)
RESUMED = dataclasses.replace(METHOD, rate=METHOD.rate / 2)
HALF_THE_RATE = f"{A}.actor.optim.lr={RESUMED.rate * 1e8}"
FLAGS = (
    NO_CPU_PREFLIGHT,
    *VLLM,
    *MEGATRON,
    *ADAM_AS_SGD,
    *parallel(pipeline_model=2, virtual_pipeline_model=2),
    f"{A}.actor.megatron.param_offload=true",
    f"{A}.actor.megatron.optimizer_offload=true",
    f"{A}.actor.kl_loss_coef={METHOD.kl}",
    f"{A}.actor.entropy_coeff={METHOD.entropy}",
    f"{A}.actor.ppo_mini_batch_size=4",
    f"{A}.actor.use_dynamic_bsz=false",
    f"{A}.actor.ppo_micro_batch_size_per_gpu=2",
    f"{A}.rollout.log_prob_micro_batch_size_per_gpu=4",
    f"{A}.ref.log_prob_micro_batch_size_per_gpu=5",
    f"{A}.rollout.n={N}",
    "brorl.train_fraction=0.5",  # 14 rows, which are an odd number of micro-batches
    "brorl.reference_reset_every=2",
    "trainer.save_freq=1",
)


@pytest.mark.slow
def test_brorl_plus_across_a_reference_reset_and_a_resume(launch, tmp_path):
    run = launch(tmp_path, "brorl_plus,megatron", *FLAGS, "trainer.total_training_steps=3")
    metrics = run.metrics
    run = launch(tmp_path, "brorl_plus,megatron", *FLAGS, "trainer.total_training_steps=4", HALF_THE_RATE)
    assert list(run.metrics) == [4]
    metrics |= run.metrics

    for step, reference_step in {1: 0, 2: 0, 3: 2, 4: 2}.items():
        assert metrics[step]["brorl/reference_step"] == reference_step
        assert metrics[step]["brorl/trained/row_share"] == 16 / 28
        # vLLM has the weights that Megatron trained.
        assert metrics[step]["training/rollout_probs_diff_max"] < 1e-4
        error = (RESUMED if step == 4 else METHOD).error(run, step, n=N, reference_step=reference_step)
        print(f"step {step}: {error:.1e}, {metrics[step]['training/rollout_probs_diff_max']:.1e}")
        assert error < 1e-4
    # The resumed run has neither the first model as its reference, nor the actor that it loaded.
    assert all(RESUMED.error(run, 4, n=N, reference_step=wrong) > 1e-3 for wrong in (0, 3))


@pytest.mark.slow
def test_separate_async_swaps_the_offloaded_weights_in_and_out(launch, tmp_path):
    flags = (NO_CPU_PREFLIGHT, *MEGATRON, *ADAM_AS_SGD, f"{A}.actor.megatron.param_offload=true", "trainer.save_freq=1")
    flags += (
        "brorl.mode=separate_async",
        "trainer.v1.separate_async.parameter_sync_step=2",
        f"{A}.hybrid_engine=false",
    )
    run = launch(tmp_path, "rl_plus,megatron", *flags, f"{A}.rollout.nnodes=1", f"{A}.rollout.n_gpus_per_node=1")
    assert [Method().error(run, step, mini_batches=2) for step in (1, 2)] == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.slow
def test_adaptive_with_skipped_updates_and_a_resume(launch, tmp_path):
    flags = (NO_CPU_PREFLIGHT, *VLLM, *MEGATRON, *ADAM_AS_SGD, *parallel(pipeline_model=2, virtual_pipeline_model=2))
    flags += (*adaptive.FLAGS, f"{A}.actor.optim.lr={adaptive.METHOD.rate * 1e8}", f"{A}.actor.ppo_mini_batch_size=4")
    flags += (
        f"{A}.actor.megatron.param_offload=true",
        f"{A}.actor.megatron.optimizer_offload=true",
        "trainer.save_freq=1",
    )
    steps = adaptive.BARREN, adaptive.TAUGHT, adaptive.BARREN, adaptive.MIXED
    flags += (adaptive.save_steps(tmp_path / "train.parquet", *steps),)
    run = launch(tmp_path, "adaptive,megatron", *flags, "trainer.total_training_steps=3")
    assert "Step 1 is not saved" in run.log
    assert sorted(folder.name for folder in tmp_path.glob("global_step_*")) == ["global_step_2", "global_step_3"]
    adaptive.assert_growth(run, 2)
    (tmp_path / "global_step_1/actor/model").mkdir(parents=True)
    (tmp_path / "global_step_1/actor/model/huggingface").symlink_to(run.model)  # for the oracle
    run = launch(tmp_path, "adaptive,megatron", *flags, "trainer.total_training_steps=4")
    adaptive.assert_growth(run, 4)
    assert run.metrics[4]["training/rollout_probs_diff_max"] < 1e-4
    for step in (2, 4):
        print(f"step {step}: {(error := adaptive.METHOD.error(run, step, mini_batches=2, n=adaptive.N)):.1e}")
        assert error < 1e-4
