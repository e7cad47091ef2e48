"""Experts that call tools, against verl's own tool_agent on a server that writes given texts."""

import asyncio
import json
from unittest.mock import AsyncMock

import pytest
from transformers import AutoTokenizer

from support import tiny
from support.families import R1_EOS, save_family
from support.launcher import SUPPORT
from support.scripted import job_for, scripted_generator
from verl_brorl.rehearsal.miniature import TOKENS
from verl_brorl.rehearsal.rollouts import BriefExperts
from verl_brorl.rollout.experts import ExpertRows
from verl_brorl.rollout.group_metrics import CURES
from verl_brorl.rollout.scoring.messages import Reward
from verl_brorl.rows import Outcome
from verl_brorl.sft import TraceDataset

pytestmark = pytest.mark.costly

QUESTION = [{"role": "user", "content": "20 + 22 + 1?"}]
TOOLS = f"{SUPPORT}/adding_tool.py"
THINK, ANSWER = "<think>\nAdd.\n</think>\n\n", "It is 43."
OPENED = THINK.removeprefix("<think>\n")
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": A, "b": B}}\n</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=a>\nA\n</parameter>\n<parameter=b>\nB\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GLM = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>A</arg_value>\n<arg_key>b</arg_key>\n<arg_value>B</arg_value>\n</tool_call>"  # noqa: E501
ANALYSIS = "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>"
HARMONY = 'commentary to=functions.add <|constrain|>json<|message|>{"a": A, "b": B}'
# Each family's format, and what its model writes: before a call or an answer, the call, after it, and as its answer.
WRITES = {
    "qwen2_5": ("hermes", THINK, HERMES, "<|im_end|>", f"{ANSWER}<|im_end|>"),
    "qwen3": ("hermes", THINK, HERMES, "<|im_end|>", f"{ANSWER}<|im_end|>"),
    "qwen3_5": ("qwen3_coder", OPENED, XML, "<|im_end|>", f"{ANSWER}<|im_end|>"),
    "nemotron": ("qwen3_coder", OPENED, XML, "\n<|im_end|>", f"{ANSWER}<|im_end|>"),
    "glm": ("glm", f"\n{THINK}", GLM, "<|observation|>", f"{ANSWER}<|user|>"),
    "gpt_oss": ("gpt-oss", ANALYSIS, HARMONY, "<|call|>", f"final<|message|>{ANSWER}<|return|>"),
}


def filled(call, a, b):
    return call[::-1].replace("B", str(b)[::-1], 1).replace("A", str(a)[::-1], 1)[::-1]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*sums, name="add", **more):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"a": a, "b": b}}} for a, b in sums]
    return said("assistant", None, tool_calls=calls, **more)


TRACE = [
    calling((20, 22), reasoning_content="Add."),
    said("tool", "sum=42"),
    calling((42, 1), reasoning_content="Add."),
    said("tool", "sum=43"),
    said("assistant", THINK + ANSWER),
]


@pytest.fixture
def agent(recipe_with, tmp_path):
    def agent(name, *texts, **settings):
        settings = {"function_tool_path": TOOLS} | settings
        flags = [f"actor_rollout_ref.rollout.multi_turn.{key}={value}" for key, value in settings.items()]
        model = f"actor_rollout_ref.model.path={save_family(name, tmp_path / 'model')}"
        return scripted_generator(recipe_with("rl_plus", model, "data.max_prompt_length=4096", *flags), *texts)

    return agent


def rollout_and_experts(generator, cell, teacher=None, rows=ExpertRows, **columns):
    async def pay(job, trajectories):
        trajectories[0].reward = Reward(1.0, {}, True)

    async def run():
        job, outcome = job_for(QUESTION, cell, **{"agent_name": "tool_agent"} | columns), Outcome()
        job.teacher_cell = teacher
        rollout = await (await generator.prepare(job))[0](0)
        prompt_only_output = generator.trajectory(job, 0, [rollout]).prompt_only_output
        return (
            rollout,
            await rows(generator, AsyncMock(score=pay)).build_experts(job, prompt_only_output, outcome),
            outcome,
        )

    generator._single_turn = None  # it is bound to an event loop
    return asyncio.run(run())


def assert_same(generator, cell, turns, **columns):
    rollout, experts, outcome = rollout_and_experts(generator, cell, **columns)
    assert outcome.experts == {"used": 1}, outcome.expert_notes
    fields, decode = experts[0].fields[0], generator.tokenizer.decode
    assert decode(fields["input_ids"]) == decode(rollout.prompt_ids + rollout.response_ids)
    assert fields["input_ids"].tolist() == rollout.prompt_ids + rollout.response_ids
    assert fields["loss_mask"].tolist() == rollout.response_mask
    assert experts[0].turns[0].num_turns == experts[0].rows[0].num_turns == rollout.num_turns == turns
    return rollout


def script(name):
    _, before, call, after, answer = WRITES[name]
    return [before + filled(call, 20, 22) + after, before + filled(call, 42, 1) + after, before + answer]


@pytest.mark.parametrize("name", WRITES)
def test_an_expert_with_two_calls_has_the_tokens_and_the_mask_of_a_rollout(agent, tmp_path, name):
    generator = agent(name, *script(name) * 2, format=WRITES[name][0])
    rollout = assert_same(generator, [said("system", "Be brief."), *QUESTION, *TRACE], 6)
    first, second, last = script(name)
    in_text = [said("assistant", first), TRACE[1], said("assistant", second), TRACE[3], said("assistant", last)]
    assert_same(generator, in_text, 6)

    for trace in TRACE, in_text:
        file = tiny.save_rows(tmp_path / "sft.parquet", [{"messages": QUESTION + trace}])
        config = {"pad_mode": "no_padding", "max_length": 8192, "function_tool_path": TOOLS}
        row = TraceDataset(str(file), AutoTokenizer.from_pretrained(tmp_path / "model"), config)[0]
        assert row["input_ids"].tolist() == rollout.prompt_ids + rollout.response_ids
        assert row["loss_mask"].tolist() == [0] * len(rollout.prompt_ids) + rollout.response_mask


def test_an_r1_distill_calls_in_its_text(agent):
    call = filled(HERMES, 20, 22)
    generator = agent("r1_distill", OPENED + call + R1_EOS, THINK + ANSWER + R1_EOS)
    assert_same(generator, [said("assistant", THINK + call), *TRACE[1::3]], 4)


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_parallel_calls_have_their_output_in_order_and_cut_as_the_agent_cuts_it(agent, side):
    calls = f"{filled(HERMES, 20, 22)}\n{filled(HERMES, 42, 1)}<|im_end|>"
    settings = {"max_parallel_calls": 2, "max_tool_response_length": 5, "tool_response_truncate_side": side}
    turn = calling((20, 22), (42, 1))
    for call, call_id in zip(turn["tool_calls"], "xy", strict=True):
        call |= {"id": call_id, "function": {"name": "add", "arguments": json.dumps(call["function"]["arguments"])}}
    outputs = said("tool", "sum=43", tool_call_id="y"), said("tool", "sum=42", tool_call_id="x")
    generator = agent("qwen2_5", calls, f"{ANSWER}<|im_end|>", **settings)
    rollout = assert_same(generator, [turn, *outputs, said("assistant", ANSWER)], 4)
    assert "(truncated)" in generator.tokenizer.decode(rollout.response_ids)


@pytest.mark.parametrize("settings", [{"max_user_turns": 2}, {"max_assistant_turns": 3}])
def test_a_trace_may_reach_a_limit(agent, settings):
    assert_same(agent("qwen2_5", *script("qwen2_5"), **settings), TRACE, 6)


def test_a_plain_answer_counts_its_own_turns_and_not_a_siblings(agent):
    rollout, (expert,), _ = rollout_and_experts(agent("qwen2_5", *script("qwen2_5")), ANSWER)
    assert (rollout.num_turns, expert.turns[0].num_turns) == (6, 2)


@pytest.mark.parametrize(
    ("settings", "columns", "cell", "kind", "cause"),
    [
        ({}, {"agent_name": "single_turn_agent"}, TRACE, "no_tools", "single_turn_agent"),
        ({"function_tool_path": "null"}, {}, TRACE, "no_tools", "no tools"),
        ({}, {"extra_info": {"tool_selection": ["other"]}}, TRACE, "no_tools", "no tools"),
        ({}, {}, [calling((1, 2), name="multiply"), *TRACE[3:]], "no_tools", "multiply"),
        ({"max_user_turns": 1}, {}, TRACE, "tool_limits", "max_user_turns=1"),
        ({"max_assistant_turns": 2}, {}, TRACE, "tool_limits", "max_assistant_turns=2"),
        ({}, {}, [calling((1, 2), (3, 4)), TRACE[1], *TRACE[3:]], "tool_limits", "max_parallel_calls=1"),
        ({"format": "seed"}, {}, TRACE, "bad_turns", "format=seed"),
        ({}, {}, TRACE[:4], "bad_turns", "no answer"),
        ({}, {}, filled(HERMES, 1, 2) + ANSWER, "bad_turns", "no output"),
        ({}, {}, f"{filled(HERMES, 1, 2)}<tool_response>3</tool_response>{ANSWER}", "bad_turns", "inside"),
        ({}, {}, [said("assistant", "7"), said("user", "Try again."), *TRACE], "bad_turns", "user"),
    ],
)
def test_a_trace_that_no_rollout_could_be_is_counted(agent, settings, columns, cell, kind, cause):
    _, experts, outcome = rollout_and_experts(agent("qwen2_5", "?<|im_end|>", **settings), cell, **columns)
    assert (experts, outcome.experts) == ([], {kind: 1})
    assert cause in outcome.expert_notes[kind]
    assert kind in CURES


def test_a_teachers_values_may_leave_the_tools_output_out(agent):
    generator = agent("qwen2_5", *script("qwen2_5") * 4)
    mask = rollout_and_experts(generator, TRACE)[0].response_mask
    for count in sum(mask), len(mask):
        _, (expert,), _ = rollout_and_experts(generator, TRACE, [-1.0] * count)
        assert expert.fields[0]["rollout_log_probs"].tolist() == [-own for own in mask]
    assert rollout_and_experts(generator, TRACE, [-1.0])[2].experts == {"bad_log_probs": 1}


def test_a_rehearsal_scores_the_whole_trace_and_trains_on_its_start(agent):
    rollout, (expert,), _ = rollout_and_experts(agent("qwen2_5", *script("qwen2_5")), TRACE, rows=BriefExperts)
    assert expert.turns[0].response_ids.tolist() == rollout.response_ids
    assert (expert.rows[0].response_len, len(expert.fields[0]["loss_mask"])) == (TOKENS, TOKENS)
    assert expert.rows[0].is_expert
    assert expert.reward.is_right
