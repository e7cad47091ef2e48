"""`prepare` and `check` on traces that call tools."""

import json

import pyarrow.parquet as pq
import pytest

from support import tiny
from verl_brorl.check.verdict import CheckOptions, check
from verl_brorl.cli import main
from verl_brorl.prepare import spool
from verl_brorl.text.chat_tokens import ModelOptions


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


def without_null_calls(messages):
    return [{name: value for name, value in message.items() if value is not None} for message in messages]


QUESTION, ANSWER = said("user", "2 + 2? Use \\boxed{}."), said("assistant", "\\boxed{4}")
FIRST, SECOND = {"a": 0.5}, {"b": 2}
OUTPUTS = [said("tool", "1"), said("tool", "4")]
KEPT = [said("assistant", "", tool_calls=[call(json.dumps(FIRST)), call(json.dumps(SECOND))]), *OUTPUTS, ANSWER]
OPENAI = [said("assistant", None, tool_calls=[call(FIRST), call(SECOND)]), *OUTPUTS, ANSWER]
SHAREGPT = [
    {"from": "human", "value": QUESTION["content"]},
    {"from": "function_call", "value": json.dumps([call(FIRST)["function"], call(SECOND)["function"]])},
    {"from": "observation", "value": "[1, 4]"},
    {"from": "gpt", "value": ANSWER["content"]},
]
IN_TEXT = [said("assistant", '<tool_call>{"name": "add", "arguments": {}}</tool_call>'), said("tool", "4"), ANSWER]


def verl_row(target, **columns):
    return {"data_source": "x", "prompt": [QUESTION], "reward_model": {"ground_truth": "4"}, "target": target} | columns


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize(
    ("row", "target"),
    [
        ({"messages": [QUESTION, *OPENAI], "answer": "4"}, KEPT),
        ({"messages": [QUESTION, *KEPT]}, KEPT),
        ({"conversations": SHAREGPT, "answer": "4"}, KEPT),
        ({"question": QUESTION["content"], "trace": json.dumps(OPENAI), "answer": "4"}, KEPT),
        ({"messages": [QUESTION, IN_TEXT[0], said("user", "<tool_response>\n4\n</tool_response>"), ANSWER]}, IN_TEXT),
        (verl_row([said("system", "Add."), QUESTION, *OPENAI]), KEPT),
        (verl_row([OPENAI, [ANSWER], IN_TEXT]), [*KEPT, ANSWER, *IN_TEXT]),
        (verl_row([*KEPT, ANSWER, *IN_TEXT]), [*KEPT, ANSWER, *IN_TEXT]),
    ],
)
def test_prepare_keeps_the_turns(save, convert, tmp_path, row, target, parquet):
    (written,), _ = convert(str(tiny.save_rows(tmp_path / "in.parquet", [row])) if parquet else save([row]))
    assert written["prompt"] == [QUESTION]
    assert without_null_calls(written["target"]) == target


def test_prepare_counts_traces_that_no_rollout_could_be(save, convert):
    traces = [OPENAI[:3], [OPENAI[0], ANSWER], [said("assistant", "5"), said("user", "No."), ANSWER]]
    rows, summary = convert(save([{"question": "2 + 2?", "answer": "4", "trace": trace} for trace in traces]))
    assert [row["target"] for row in rows] == [None] * 3
    assert set(summary.without_expert.counts) == {
        "it has no answer after its last tool output",
        "a tool call has no output",
        "a user or system turn comes in the middle of it",
    }


@pytest.mark.costly
def test_supervised_rows_keep_the_turns_and_mask_the_output(save, tmp_path, tiny_model, monkeypatch):
    from transformers import AutoTokenizer

    from verl_brorl.sft import TraceDataset

    monkeypatch.setattr(spool, "BATCH_ROWS", 1)  # the first batch has no tool_calls in its schema
    source, out = save([verl_row([ANSWER]), verl_row([OPENAI, IN_TEXT])]), str(tmp_path / "sft.parquet")
    assert main(["prepare", source, "--for", "sft", "--out", out]) == 0
    written = [without_null_calls(row["messages"]) for row in pq.read_table(out).to_pylist()]
    assert written == [[QUESTION, ANSWER], [QUESTION, *KEPT], [QUESTION, *IN_TEXT]]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    row = TraceDataset(out, tokenizer, {"pad_mode": "no_padding"})[2]
    masked, trained = (tokenizer.decode(row["input_ids"][row["loss_mask"] == own]) for own in (0, 1))
    assert trained == f"{IN_TEXT[0]['content']}<|end|>\\boxed{{4}}<|end|>"
    assert masked == f"user:{QUESTION['content']}<|end|>assistant:tool:4<|end|>assistant:"


def test_check_says_what_the_traces_need_and_which_will_be_skipped(save):
    long = [IN_TEXT[0], said("tool", "4" * 300), ANSWER]
    rows = [verl_row(KEPT), verl_row(long, agent_name="tool_agent"), verl_row(KEPT[:3])]
    rows += [verl_row(KEPT, agent_name="single_turn_agent"), verl_row(KEPT, extra_info={"tool_selection": ["other"]})]
    findings = check(save(rows), CheckOptions())
    assert any(note.startswith("2 traces call tools") for note in findings.notes)
    for text in [
        "no answer after its last tool output, so training will skip it (line 3)",
        "single_turn_agent, so training will skip it (line 4)",
        "tool_selection leaves out, so training will skip it (line 5)",
        "default_agent_loop=tool_agent",
        "max_parallel_calls=2",
        "max_tool_response_length=300",
    ]:
        assert any(text in warning for warning in findings.warnings), text


@pytest.mark.costly
def test_check_with_a_model_measures_every_turn(save, tiny_model):
    own = len(IN_TEXT[0]["content"]) + len(ANSWER["content"]) + 2
    length = own + len("tool:4") + 1 + len("assistant:")
    file = save([verl_row(IN_TEXT, agent_name="tool_agent", target_log_probs=[-1.0] * own)])
    findings = check(file, CheckOptions(model=ModelOptions(tiny_model, 100, length)))
    assert findings.warnings == []
    assert "tool:4" in findings.example[f"response, {length} tokens"]
    (warning,) = check(file, CheckOptions(model=ModelOptions(tiny_model, 100, length - 1))).warnings
    assert f"over {length - 1} tokens" in warning
