"""Prompts and experts of each model family, against verl's own agent loops on a server that writes a given text."""

import asyncio
import json
import logging
from unittest.mock import AsyncMock

import pytest
from transformers import AutoTokenizer
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from support import tiny
from support.families import CHATML, FAMILIES, R1_ASSISTANT, R1_BOS, R1_EOS, R1_STYLE, R1_USER, save_family
from support.launcher import SUPPORT
from support.scripted import job_for, scripted_generator
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.experts import ExpertRows
from verl_brorl.rollout.scoring.messages import Reward
from verl_brorl.rows import TRAIN, Group, Outcome
from verl_brorl.sft import TraceDataset
from verl_brorl.text.chat_tokens import ChatTokens, ModelOptions

pytestmark = pytest.mark.costly

QUESTION = [{"role": "user", "content": "20 + 22?"}]
TRACE = "<think>\nAdd.\n</think>\n\nIt is 42."
AFTER_THINK = "Add.\n</think>\n\nIt is 42."
IN_CHANNELS = "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>It is 42."
# What a model writes when it gives that trace, where it is not the trace itself.
WRITTEN = dict.fromkeys(["qwen3_5", "r1_distill", "r1_distill_llama", "nemotron"], AFTER_THINK)
WRITTEN |= {"gpt_oss": IN_CHANNELS, "glm": f"\n{TRACE}"}


class OwnLoop(SingleTurnAgentLoop):
    """verl builds any loop but its own anew for each rollout."""


@pytest.fixture
def config_for(recipe_with, monkeypatch):
    monkeypatch.setitem(_agent_loop_registry, "ours", {"_target_": OwnLoop})
    return lambda model, *flags: recipe_with("rl_plus", f"actor_rollout_ref.model.path={model}", *flags)


def roll_out(generator, **columns):
    async def run():
        run_loop, _ = await generator.prepare(job_for(QUESTION, **columns))
        return await run_loop(0)

    return asyncio.run(run())


def experts(generator, trace, outcome):
    async def pay(job, trajectories):
        trajectories[0].reward = Reward(1.0, {}, True)

    async def run():
        job = job_for(QUESTION, trace)
        _, prompt_only_output = await generator.prepare(job)
        return await ExpertRows(generator, AsyncMock(score=pay)).build_experts(job, prompt_only_output, outcome)

    generator._single_turn = None  # it is bound to an event loop
    return [expert.fields[0]["input_ids"].tolist() for expert in asyncio.run(run())]


def supervised(model, folder, last, config=None, **columns):
    file = tiny.save_rows(folder / "sft.parquet", [{"messages": [*QUESTION, {"role": "assistant"} | last], **columns}])
    config = {"pad_mode": "no_padding", "max_length": 4096} | (config or {})
    return TraceDataset(str(file), AutoTokenizer.from_pretrained(model), config)[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_expert_has_the_tokens_of_a_rollout_that_wrote_its_text(config_for, tmp_path, name):
    model = save_family(name, tmp_path / "model")
    generator = scripted_generator(config_for(model), WRITTEN.get(name, TRACE) + FAMILIES[name].end_of_turn)
    rollout = roll_out(generator, agent_name="ours")
    prompt, response = rollout.prompt_ids, rollout.response_ids
    assert prompt == generator.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert prompt.count(generator.tokenizer.bos_token_id) == FAMILIES[name].adds_bos

    assert experts(generator, TRACE, Outcome()) == [prompt + response]
    for last in {"content": TRACE}, {"content": "It is 42.", "reasoning_content": "Add."}:
        row = supervised(model, tmp_path, last)
        assert row["input_ids"].tolist() == prompt + response
        assert row["loss_mask"].tolist() == [0] * len(prompt) + [1] * len(response)
    chat = ChatTokens(ModelOptions(str(model)))
    assert (chat.prompt_ids(QUESTION), chat.encoder.encode(prompt, TRACE)) == (prompt, response)
    # A teacher's trace is its response as `evaluate` decoded it.
    assert chat.encoder.encode(prompt, chat.decode_for_reward(response)) == response


@pytest.mark.parametrize(
    ("trace", "written"),
    [("It is 42.", "<|channel|>final<|message|>It is 42."), (IN_CHANNELS + "<|return|>", IN_CHANNELS)],
)
def test_gpt_oss_gets_its_channels_once(tmp_path, trace, written):
    chat = ChatTokens(ModelOptions(str(save_family("gpt_oss", tmp_path))))
    assert chat.tokenizer.decode(chat.encoder.encode(chat.prompt_ids(QUESTION), trace)) == written + "<|return|>"


@pytest.mark.parametrize("name", ["r1_distill", "r1_distill_llama"])
@pytest.mark.parametrize("own_template", [False, True])
def test_an_r1_distill_takes_a_tools_output(config_for, tmp_path, name, own_template):
    model = save_family(name, tmp_path, R1_STYLE if own_template else None)
    call = f'</think><tool_call>{{"name": "add", "arguments": {{"a": 20, "b": 22}}}}</tool_call>{R1_EOS}'
    tool = f"actor_rollout_ref.rollout.multi_turn.function_tool_path={SUPPORT}/adding_tool.py"
    generator = scripted_generator(config_for(model, tool), call, f"It is 42.{R1_EOS}")
    rollout = roll_out(generator, agent_name="tool_agent")

    tokenizer = generator.tokenizer
    turns = [*QUESTION, {"role": "assistant", "content": ""}, {"role": "tool", "content": "sum=42"}]
    output = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False).rpartition(R1_EOS)[2]
    assert tokenizer.decode(rollout.prompt_ids) == f"{R1_BOS}{R1_USER}20 + 22?{R1_ASSISTANT}<think>\n"
    assert tokenizer.decode(rollout.response_ids) == f"{call}{output}It is 42.{R1_EOS}"
    masked = [token for token, mask in zip(rollout.response_ids, rollout.response_mask, strict=True) if not mask]
    assert tokenizer.decode(masked) == output


def test_a_tokenizer_without_the_tokens_of_its_model_type_gets_its_template_alone(config_for, tmp_path):
    model = save_family("r1_distill", tmp_path, "{{ messages[0].content }} A:")
    generator = scripted_generator(config_for(model), "42")
    assert generator.tokenizer.decode(roll_out(generator).prompt_ids) == "20 + 22? A:"


def test_qwen_keeps_the_builder_that_adds_the_newline_after_its_turn(config_for, tmp_path):
    tool = "actor_rollout_ref.rollout.multi_turn."
    flags = (f"{tool}function_tool_path={SUPPORT}/adding_tool.py", f"{tool}format=always", f"{tool}max_user_turns=1")
    generator = scripted_generator(config_for(save_family("qwen2_5", tmp_path), *flags), "a<|im_end|>", "b")
    assert generator.tokenizer.decode(roll_out(generator, agent_name="tool_agent").response_ids)[:12] == "a<|im_end|>\n"


def with_context(model, positions):
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": positions}
    (model / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize(
    ("positions", "flag", "cause"),
    [
        (16, "max_model_len=null", "the model's max_position_embeddings=16"),
        (64, "max_model_len=16", "actor_rollout_ref.rollout.max_model_len=16"),
        (18, "name=sglang", "the model's max_position_embeddings=18"),
    ],
)
def test_an_expert_ends_where_a_rollout_must(config_for, tmp_path, caplog, positions, flag, cause):
    """The prompt has 13 tokens, and a trace's stop token counts."""
    model = with_context(save_family("r1_distill", tmp_path), positions)
    generator = scripted_generator(config_for(model, f"actor_rollout_ref.rollout.{flag}"))
    assert list(map(len, experts(generator, "42", Outcome()))) == [16]
    group = Group("uid", TRAIN, 1, "sums", "uid")
    assert experts(generator, "42.", group.outcome) == []
    metrics = group_metrics.report([group], n=1, with_experts=True, scored=True).metrics
    assert (metrics["brorl/expert/beyond_context"], metrics["brorl/expert/too_long"]) == (1, 0)
    assert f"17 tokens with the prompt, and {cause}" in caplog.text
    assert "max_response_length" not in caplog.text


def test_supervised_rows_beyond_the_context_are_named(tmp_path, caplog):
    model = with_context(save_family("r1_distill", tmp_path / "model"), 16)
    with caplog.at_level(logging.WARNING):
        supervised(model, tmp_path, {"content": "42"})
        supervised(model, tmp_path, {"content": "42."}, {"max_length": 16, "truncation": "right"})
        assert "no rollout" not in caplog.text
        supervised(model, tmp_path, {"content": "42."})
    assert all(part in caplog.text for part in ("17 tokens", "no rollout", "max_position_embeddings=16"))


def test_a_supervised_prompt_has_its_rows_tools_and_thinking_switch(tmp_path):
    template = "{{ tools[0].name if tools }} {{ enable_thinking }} " + CHATML
    model = save_family("qwen2_5", tmp_path / "model", template)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for start, config, columns in [
        ("add False ", {"enable_thinking_default": True}, {"tools": [{"name": "add"}], "enable_thinking": False}),
        (" True ", {"enable_thinking_default": True}, {"tools": None, "enable_thinking": None}),
        (" False ", {"apply_chat_template_kwargs": {"enable_thinking": False}, "enable_thinking_default": "none"}, {}),
    ]:
        row = supervised(model, tmp_path, {"content": "42"}, config, **columns)
        assert tokenizer.decode(row["input_ids"]).startswith(start)


def test_supervised_rows_with_images_are_refused(tmp_path):
    with pytest.raises(ValueError, match="text only"):
        supervised(save_family("qwen2_5", tmp_path / "model"), tmp_path, {"content": "42"}, images=["a.png"])
