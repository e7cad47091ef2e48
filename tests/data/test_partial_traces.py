"""Traces that stop before their answers, which serve as prefixes."""

import pytest

from verl_brorl.cli import main

pytestmark = pytest.mark.costly

RIGHT, WRONG, PARTIAL, THINKING = (
    "So \\boxed{42}",
    "So \\boxed{41}",
    "First add the tens.",
    "<think>\nIs it \\boxed{7}? No",
)


def traces(rows):
    return [[message["content"] for message in row["target"] or ()] for row in rows]


@pytest.mark.parametrize(
    ("cells", "usual", "with_flag"),
    [
        ({"solution": PARTIAL}, [], [PARTIAL]),
        ({"solution": THINKING}, [], [THINKING]),
        ({"solution": WRONG}, [], []),
        ({"solution": RIGHT}, [RIGHT], [RIGHT]),
        ({"generations": [WRONG, PARTIAL, PARTIAL, THINKING, RIGHT]}, [RIGHT], [RIGHT, PARTIAL, THINKING]),
        ({"thinking": "Hm"}, ["<think>\nHm\n</think>\n\n\\boxed{42}"], ["<think>\nHm"]),
        ({"thinking": "Hm", "response": ""}, [], ["<think>\nHm"]),
        ({"thinking": "Hm", "response": PARTIAL}, [], [f"<think>\nHm\n</think>\n\n{PARTIAL}"]),
        ({"response": PARTIAL, "is_correct": False, "is_complete": False}, [], [PARTIAL]),
        ({"response": THINKING, "is_correct": False}, [], [THINKING]),
        ({"response": "It comes to 41.", "is_correct": False}, [], []),
        ({"response": WRONG, "is_complete": False}, [], []),
    ],
)
def test_they_are_kept_as_they_are_and_wrong_ones_are_not(save, convert, cells, usual, with_flag):
    source = save([{"problem": "12 + 30?", "answer": "42"} | cells])
    rows, summary = convert(source, experts=3)
    assert traces(rows) == [usual]
    assert ("--keep-partial" in str(list(summary.without_expert))) == (bool(with_flag) and not usual)
    rows, summary = convert(source, experts=3, keep_partial=True)
    assert traces(rows) == [with_flag]
    assert summary.without_expert.total == (not with_flag)


def test_a_right_trace_comes_before_a_partial_one(save, convert):
    source = save([{"problem": "12 + 30?", "answer": "42", "generations": [PARTIAL, RIGHT]}])
    assert traces(convert(source, keep_partial=True)[0]) == [[RIGHT]]


def test_a_program_is_partial_until_its_block_ends(save, convert, bubblewrap):
    programs = ["The answer is a loop.\n```python\ndef f():", "```python\ndef f():\n    return 2\n```"]
    rows = [{"text": "Write f.", "test_list": ["assert f() == 1"], "response": each} for each in programs]
    assert traces(convert(save(rows), {"trace": "response"}, keep_partial=True)[0]) == [programs[:1], []]


def in_verls_format(*texts):
    row = {"data_source": "x", "reward_model": {"ground_truth": "42"}}
    return [row | {"prompt": [{"role": "user", "content": f"q{n}"}], "target": text} for n, text in enumerate(texts)]


def test_the_flag_judges_a_file_in_verls_format_too(save, convert):
    rows, _ = convert(save(in_verls_format(RIGHT, WRONG, PARTIAL)), keep_partial=True)
    assert traces(rows) == [[RIGHT], [], [PARTIAL]]


@pytest.mark.parametrize("flags", [["--for", "sft"], ["--experts", "0"]])
def test_it_is_refused_where_it_cannot_serve(save, tmp_path, capsys, flags):
    source = save(in_verls_format(PARTIAL))
    assert main(["prepare", source, "--out", str(tmp_path / "out.parquet"), "--keep-partial", *flags]) == 2
    assert "--keep-partial" in capsys.readouterr().err


def test_check_says_what_each_use_makes_of_a_trace(save, capsys):
    source = save(in_verls_format(RIGHT, WRONG, PARTIAL, THINKING, "\\boxed{42}"))
    assert main(["check", source]) == 0
    printed = capsys.readouterr().out
    assert "warning: 2 of 5 traces: it has no final answer, so training will skip it unless it is for a" in printed
    assert "warning: 1 of 5 traces: the reward rejects it, so training will skip it" in printed
    assert main(["check", source, "--expert-use", "prefix"]) == 0
    printed = capsys.readouterr().out
    assert "note: 2 of 5 traces: it has no final answer, which a prefix does not need" in printed
    assert "warning: 1 of 5 traces: the reward rejects it, but training judges no trace for a prefix" in printed
    assert "warning: 1 of 5 traces: it starts with its answer" in printed
    assert main(["check", source, "--expert-use", "prefix", "--log-probs-key", "p"]) == 2


def test_a_prefix_may_be_long_and_never_close_its_thinking(save, capsys, tiny_model):
    flags = ["--model", tiny_model, "--max-response-length", "5", "--template-kwargs", '{"opening": "<think>"}']
    for use, warnings in ("whole", 2), ("prefix", 0):
        assert main(["check", save(in_verls_format(THINKING)), *flags, "--expert-use", use]) == 0
        assert f"{warnings} warning(s)" in capsys.readouterr().out
