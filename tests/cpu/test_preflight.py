"""What the CPU back end accepts of a critic."""

import pytest

from verl_brorl.cpu import preflight


@pytest.fixture
def problems(recipe_with, monkeypatch):
    monkeypatch.setenv("VERL_PLATFORM", "cpu")
    return lambda *flags: preflight.problems(recipe_with("[plugin,cpu]", *flags))


@pytest.mark.parametrize(
    "flag",
    ["critic.strategy=megatron", "critic.fsdp.ulysses_sequence_parallel_size=2", "critic.model.use_fused_kernels=true"],
)
def test_a_critics_settings_count_only_if_there_is_one(problems, flag):
    assert problems("critic.model.path=model") == problems(flag, "algorithm.adv_estimator=grpo") == []
    (problem,) = problems("critic.model.path=model", flag)
    assert flag.partition("=")[0] in problem


def test_a_critic_needs_a_model(problems):
    (problem,) = problems("algorithm.adv_estimator=grpo", "critic.enable=true")
    assert "critic.enable=true" in problem
    assert "critic.model.path" in problem
