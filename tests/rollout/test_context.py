import math

import pytest

from verl_brorl.text.chat_tokens import model_positions, rollout_context


@pytest.mark.parametrize(
    ("rollout", "tokens", "setting"),
    [
        ({"name": "vllm"}, 512, "max_position_embeddings=512"),
        ({"name": "vllm", "max_model_len": 100}, 100, "rollout.max_model_len=100"),
        ({"name": "vllm", "engine_kwargs": {"vllm": {"max_model_len": 100}}}, 100, "vllm.max_model_len=100"),
        ({"name": "vllm", "engine_kwargs": {"sglang": {"context_length": 100}}}, 512, "embeddings=512"),
        ({"name": "sglang"}, 510, "max_position_embeddings=512"),
        ({"name": "sglang", "max_model_len": 512}, 510, "max_position_embeddings=512"),
        ({"name": "sglang", "max_model_len": 100}, 99, "rollout.max_model_len=100"),
        ({"name": "sglang", "engine_kwargs": {"sglang": {"context_length": 100}}}, 98, "context_length=100"),
        ({"name": "sglang", "engine_kwargs": {"sglang": {"context_length": 999}}}, 511, "embeddings=512"),
    ],
)
def test_the_tightest_limit_ends_a_row(rollout, tokens, setting):
    context = rollout_context(rollout, 512)
    assert context.tokens == tokens
    assert context.setting.endswith(setting)


def test_a_model_may_keep_its_context_in_its_text_config_or_name_none():
    assert model_positions({"text_config": {"max_position_embeddings": 7}}) == 7
    assert rollout_context({}, model_positions({"text_config": None})).room(5) == math.inf
