"""The real SGLang: through main_ppo, and under our client alone."""

import json
import tempfile
from pathlib import Path

import pytest

from support import adaptive
from support.engines import ENVIRONMENT, FSDP1_ON_TWO_RANKS, NO_CPU_PREFLIGHT, SGLANG
from support.launcher import Launcher, wait_until
from support.oracle import PLAIN_SGD
from verl_brorl.local_ray import forked_python, private_ray
from verl_brorl.text.chat_tokens import rollout_context

pytestmark = pytest.mark.e2e

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SGLANG_ENVIRONMENT = ENVIRONMENT | {"SGLANG_USE_CPU_ENGINE": "1"}
POSITIONS, ROLLOUTS, TOKENS = 256, 6, 100  # of the tiny model, and as in sglang_scenarios.py


@pytest.fixture(scope="module")
def python():
    """Every process forks from one that has the stand-ins, so this cannot be the one that vLLM's tests use."""
    preloaded = ["cpu_sglang", "verl.workers.rollout.sglang_rollout.async_sglang_server"]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        forked_python(Path(folder), preloaded, SGLANG_ENVIRONMENT) as python,
    ):
        yield python


@pytest.fixture
def launch(python, inputs):
    return Launcher(python, inputs, SGLANG_ENVIRONMENT)


def test_adaptive_with_experts_on_two_servers(launch, tmp_path):
    flags = (NO_CPU_PREFLIGHT, *SGLANG, *PLAIN_SGD, *adaptive.FLAGS)
    flags += (f"{ACTOR}.optim.lr={adaptive.METHOD.rate}", f"{ACTOR}.ppo_mini_batch_size=4", *FSDP1_ON_TWO_RANKS)
    flags += (adaptive.save_steps(tmp_path / "train.parquet", adaptive.MIXED, adaptive.MIXED), "trainer.test_freq=2")
    run = launch(tmp_path, "adaptive", *flags)
    assert run.log.count("SGLang http server") == 2
    for step in (1, 2):
        adaptive.assert_growth(run, step)
        assert run.metrics[step]["brorl/lost/share"] == 0
        # The server starts with random weights, and step 2 needs those of step 1.
        assert run.metrics[step]["training/rollout_probs_diff_max"] < 1e-4
        print(f"step {step}: {(error := adaptive.METHOD.error(run, step, mini_batches=2, n=adaptive.N)):.1e}")
        assert error < 1e-4
    assert any(name.startswith("val-core/single/") for name in run.metrics[2])


@pytest.mark.slow
def test_colocate_async(launch, tmp_path):
    run = launch(tmp_path, "brorl_plus", NO_CPU_PREFLIGHT, *SGLANG, "brorl.mode=colocate_async")
    for step in (1, 2):
        assert [sum(row["is_expert"] for row in group) for group in run.groups(step)] == [1] * 4
        assert run.metrics[step]["brorl/lost/share"] == 0 < run.metrics[step]["actor/grad_norm"]
        assert run.metrics[step]["training/rollout_probs_diff_max"] < 1e-2


@pytest.fixture(scope="module")
def scenarios(python, inputs, tmp_path_factory):
    log = tmp_path_factory.mktemp("scenarios") / "log"
    command = [*python, str(Path(__file__).with_name("sglang_scenarios.py")), "+recipe=cpu", *SGLANG]
    command += [f"actor_rollout_ref.model.path={inputs}/model", "actor_rollout_ref.model.external_lib=null"]
    command += [f"{ROLLOUT}.max_num_seqs=2", f"{ROLLOUT}.full_determinism=true"]
    with private_ray(command, log, SGLANG_ENVIRONMENT) as process:
        wait_until(lambda: False, process, log)
    assert log.with_name("results.json").exists(), log.read_text()[-6000:]
    return json.loads(log.with_name("results.json").read_text())


def test_partial_rollouts_that_were_aborted_in_the_queue_go_on(scenarios):
    assert 0 in scenarios["partial_rollouts"]["aborted"]
    assert scenarios["partial_rollouts"]["ends"] == [TOKENS] * ROLLOUTS


def test_a_group_that_is_cancelled_in_the_queue_leaves_nothing_in_the_server(scenarios):
    assert 0 in scenarios["cancelled_group"]["aborted"]
    assert scenarios["cancelled_group"]["kept"] == []


@pytest.mark.parametrize("max_model_len", [POSITIONS // 2, POSITIONS - 1, POSITIONS, None])
def test_a_row_that_fills_the_context_ends_where_we_expect(scenarios, max_model_len):
    expected = rollout_context({"name": "sglang", "max_model_len": max_model_len}, POSITIONS).tokens
    assert scenarios["longest_rows"][str(max_model_len or POSITIONS)] == expected
