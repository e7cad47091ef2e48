"""A twin of DeepSeek-R1-Distill-Qwen in verl's tool_agent, with a context shorter than the limits on lengths."""

import dataclasses
import json

import pytest

from support import tiny
from support.families import R1_ASSISTANT, R1_OUTPUT, R1_OUTPUT_END, R1_STYLE, R1_USER, save_family_twin
from support.launcher import SUPPORT

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

MULTI_TURN = "actor_rollout_ref.rollout.multi_turn"
CONTEXT, TEMPLATE_TOKENS = 200, 3
# The prompts that fill the context get no <think>, so that being cut off is all that can be wrong there.
TEMPLATE = R1_STYLE.replace("<think>\n", "{% if 'xxx' not in messages[0].content %}<think>\n{% endif %}")


def save_inputs(folder):
    model = save_family_twin("r1_distill", folder / "model", TEMPLATE, vocab_size=400, max_position_embeddings=CONTEXT)
    # The ids beyond the tokenizer's stop a response too, so turns are short. They decode to nothing.
    stops = json.loads((model / "generation_config.json").read_text())["eos_token_id"]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*stops, *range(270, 400)]}))
    gold = {"ground_truth": "", "style": "rule"}  # every response holds it
    rows = [tiny.problem(n, agent_name="tool_agent", reward_model=gold, target="</think>done") for n in range(2)]
    # These leave room for one token.
    prompt = [{"role": "user", "content": "x" * (CONTEXT - TEMPLATE_TOKENS - 1)}]
    rows += [
        tiny.problem(number, agent_name="single_turn_agent", prompt=prompt, reward_model=gold) for number in (2, 3)
    ]
    for name in ("train", "val"):
        tiny.save_rows(folder / f"{name}.parquet", rows)
    return folder


def test_rl_plus_with_a_tool_and_a_short_context(launch, tmp_path):
    run = dataclasses.replace(launch, inputs=save_inputs(tmp_path / "inputs"))(
        tmp_path / "run",
        "rl_plus",
        f"{MULTI_TURN}.function_tool_path={SUPPORT}/adding_tool.py",
        *(f"{MULTI_TURN}.format=always", f"{MULTI_TURN}.max_user_turns=1", "actor_rollout_ref.rollout.n=16"),
        *(f"data.max_prompt_length={CONTEXT}", f"data.max_response_length={CONTEXT}"),
        *("brorl.cut_off_is_wrong=true", "trainer.total_training_steps=1"),
    )
    metrics, rollouts = run.metrics[1], [row for row in run.rows(1) if not row["is_expert"]]
    assert [metrics[f"brorl/{name}"] for name in ("lost/share", "expert/used", "expert/beyond_context")] == [0, 2, 2]
    assert metrics["actor/grad_norm"] > 0
    assert (metrics["brorl/tools/rollouts"], metrics["brorl/tools/errors"]) == (30, 0)
    assert 0 < metrics["brorl/tools/seconds/mean"] < metrics["brorl/tools/seconds/max"]
    with_tool = [row for row in rollouts if "+1" in row["input"]]
    assert {row["input"] for row in with_tool} == {f"{R1_USER}{n}+1{R1_ASSISTANT}<think>\n" for n in range(2)}
    assert [f"{R1_OUTPUT}sum=42{R1_OUTPUT_END}" in row["output"] for row in with_tool] == [True] * 30
    assert [row["correct"] for row in with_tool] == ["</think>" in row["output"] for row in with_tool] != [True] * 30
    at_the_end = [row for row in rollouts if "xxx" in row["input"]]
    assert {row["correct"] for row in at_the_end if row["output"]} == {False}
    assert any(row["correct"] for row in at_the_end)
