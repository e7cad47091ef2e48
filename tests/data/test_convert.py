"""Each layout that users bring. The rows are made up, in the shapes of the public data sets."""

import pytest

from verl_brorl.errors import UsageError
from verl_brorl.prepare import spool
from verl_brorl.rewards.math.reward import ASK_FOR_BOX, ASK_FOR_HASHES


def user(text):
    return [{"role": "user", "content": text}]


def verl_row(gold="4", **others):
    reward_model = {"ground_truth": gold, "style": "rule"}
    return {"data_source": "aime", "prompt": user("2+2?"), "reward_model": reward_model, **others}


def gold_and_traces(row):
    return row["reward_model"]["ground_truth"], [message["content"] for message in row["target"] or []]


THOUGHT = "<think>\nhm\n</think>\n\n\\boxed{4}"
LAYOUTS = {
    "gsm8k": ({"question": "2+2?", "answer": "Two and two.\n#### 4"}, ["Two and two.\n#### 4"]),
    "short gsm8k": ({"question": "2+2?", "answer": "2+2\n#### 4"}, ["2+2\n#### 4"]),
    "math500": ({"problem": "2+2?", "solution": "So $\\boxed{4}$.", "answer": "4"}, ["So $\\boxed{4}$."]),
    "math": ({"problem": "2+2?", "solution": "So $\\boxed{4}$.", "score": 0}, ["So $\\boxed{4}$."]),
    "deepscaler": ({"problem": "2+2?", "solution": "", "answer": ["4"]}, []),
    "boxed gold": ({"problem": "2+2?", "answer": "$\\boxed{4}$"}, []),
    "r1": (
        {"problem": "2+2?", "gtruth_answer": "4", "message_thinking": "hm\n", "message_content": "\\boxed{4}"},
        [THOUGHT],
    ),
    "thinking and gold": ({"question": "2+2?", "reasoning": "<think>hm</think>", "answer": 4}, [THOUGHT]),
    "chat": ({"messages": [*user("2+2?"), {"role": "assistant", "content": THOUGHT}], "answer": "4"}, [THOUGHT]),
    "luffy": (verl_row(target=[{"role": "assistant", "content": THOUGHT}]), [THOUGHT]),
    "luffy without a trace": (verl_row(target=None), []),
    "verl with generations": (verl_row(generations=["\\boxed{5}", THOUGHT]), [THOUGHT]),
    "verl gsm8k": (verl_row(extra_info={"index": 3, "answer": "Add.\n#### 4"}), ["Add.\n#### 4"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_recognised(save, convert, layout):
    source_row, traces = LAYOUTS[layout]
    (row,), _ = convert(save([source_row]), instruction="")
    assert row["prompt"] == user("2+2?")
    assert "generations" not in row
    assert gold_and_traces(row) == ("4", traces)


def test_flags_name_other_columns(save, convert):
    source = save([{"Task": {"Text": "2+2?"}, "value": "4", "answer": "5", "work": "\\boxed{4}", "solution": "no"}])
    (row,), _ = convert(source, {"prompt": "task.text", "gold": "Value", "trace": "work"}, instruction="")
    assert (row["prompt"], gold_and_traces(row)) == (user("2+2?"), ("4", ["\\boxed{4}"]))
    with pytest.raises(UsageError, match="--trace-column: there is no column 'wrok'"):
        convert(source, {"prompt": "task.text", "trace": "wrok"})


def test_a_row_in_verls_format_keeps_all_that_it_has(save, convert):
    source_row = verl_row("025", ability="MATH", extra_info={"index": "9a-uuid"}, agent_name="tool", weight=0.5)
    added = {"target": None, "extra_info": {"index": "9a-uuid", "question": "2+2?"}}
    assert convert(save([source_row]))[0] == [source_row | added]


OPEN_R1 = {
    "problem": "2+2?",
    "answer": "4",
    "solution": "The human's \\boxed{4}",
    "generations": [
        *("cut \\boxed{4}", "flagged \\boxed{4}", "\\boxed{5}", "<think>\\boxed{4}"),
        *("A \\boxed{4}", "A \\boxed{4}", "B \\boxed{4}"),
    ],
    "is_reasoning_complete": [False] + [True] * 6,
    "correctness_math_verify": [True, False] + [True] * 5,
}


@pytest.mark.parametrize(
    ("options", "traces"),
    [
        ({}, ["A \\boxed{4}"]),
        ({"experts": 5}, ["A \\boxed{4}", "B \\boxed{4}"]),
        ({"experts": 0}, []),
        ({"experts": 2, "verify": False}, ["\\boxed{5}", "A \\boxed{4}"]),
    ],
)
def test_picks_complete_correct_generations(save, convert, options, traces):
    assert gold_and_traces(convert(save([OPEN_R1]), **options)[0][0]) == ("4", traces)


def test_a_row_whose_traces_all_fail_stays_and_is_counted(save, convert):
    (row,), summary = convert(save([OPEN_R1 | {"answer": "7"}]))
    assert row["target"] is None
    assert list(summary.without_expert) == [(1, "the reward rejects it; see --keep-partial (line 1)")]


def test_a_missing_gold_is_not_taken_from_a_models_response(save, convert):
    rows, summary = convert(save([{"problem": "a", "answer": "1"}, {"problem": "b", "response": "Maybe \\boxed{2}"}]))
    assert (len(rows), summary.dropped.counts) == (1, {"no gold answer": 1})


def test_flags_that_do_not_match_the_generations_are_refused_or_switched_off(save, convert):
    source = save([OPEN_R1 | {"correctness_math_verify": [True]}])
    with pytest.raises(UsageError, match="7 generation"):
        convert(source)
    assert gold_and_traces(convert(source, {"correct": ""})[0][0]) == ("4", ["flagged \\boxed{4}"])


def test_rows_without_a_prompt_or_a_real_gold_are_dropped_and_counted(save, convert):
    golds = ["Proof", "\\text{proof}", "#NAME?", "", None, float("nan"), "2-Jan", 0, "none", "[1, 2]"]
    rows, summary = convert(save([{"problem": "q", "answer": gold} for gold in golds] + [{"answer": "1"}]))
    assert [gold_and_traces(row)[0] for row in rows] == ["0", "none", "[1, 2]"]
    assert [row["extra_info"]["index"] for row in rows] == [7, 8, 9]
    assert summary.dropped.counts == {
        "the gold is a placeholder": 2,
        "the gold is a spreadsheet's error code": 1,
        "no gold answer": 3,
        "the gold is a date, as spreadsheets make of fractions": 1,
        "no prompt": 1,
    }


@pytest.mark.parametrize(
    ("source_row", "gold_list", "gold"),
    [
        ({"problem": "q", "final_answer": ["$2$", "$3$"]}, None, "2, 3"),
        ({"problem": "q", "answer": '["2", "2"]'}, None, "2, 2"),
        ({"problem": "q", "answer": ["2", "2.0"]}, None, "2"),
        ({"problem": "q", "answer": [2, 3]}, "alternatives", ["2", "3"]),
        (verl_row(["2", "3"]), None, ["2", "3"]),
        (verl_row(["2", "3"]), "parts", "2, 3"),
    ],
)
def test_lists_of_golds(save, convert, source_row, gold_list, gold):
    assert gold_and_traces(convert(save([source_row]), gold_list=gold_list)[0][0])[0] == gold


def test_later_batches_may_widen_the_schema(save, convert, monkeypatch):
    monkeypatch.setattr(spool, "BATCH_ROWS", 1)
    rows, _ = convert(save([verl_row("1"), verl_row(["2", "3"], extra_info={"note": "x"}), verl_row("4", target="t")]))
    assert [gold_and_traces(row) for row in rows] == [(["1"], []), (["2", "3"], []), (["4"], ["t"])]
    assert [row["extra_info"]["note"] for row in rows] == [None, "x", None]


@pytest.mark.parametrize(
    ("source_row", "options", "prompt"),
    [
        ({"problem": "q", "answer": "4"}, {}, user(f"q\n\n{ASK_FOR_BOX}")),
        (LAYOUTS["gsm8k"][0], {}, user(f"2+2?\n\n{ASK_FOR_HASHES}")),
        ({"problem": "q. Use \\boxed{}.", "answer": "4"}, {}, user("q. Use \\boxed{}.")),
        (verl_row(), {"instruction": "Box it."}, user("2+2?\n\nBox it.")),
        (verl_row(), {"system": "Think."}, [{"role": "system", "content": "Think."}, *user("2+2?")]),
    ],
)
def test_prompts_ask_for_a_form_that_the_reward_reads(save, convert, source_row, options, prompt):
    assert convert(save([source_row]), **options)[0][0]["prompt"] == prompt
