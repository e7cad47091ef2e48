"""Model-labelled answers that all match the gold. Only the question says which of them are what it asked for."""

# ruff: noqa: E501

import pytest

from verl_brorl.rewards import compute_score

# A question, its gold, answers that it rules out, and fair ones.
CASES = [
    ("List the roots in increasing order.", "-1, 2", ["2, -1"], ["-1,2", "-1 and 2.0"]),
    ("What are the least and the greatest value, respectively?", "3, 8", ["8, 3"], ["3; 8"]),
    ("Give the sides from largest to smallest.", r"5, \frac12", ["0.5, 5"], ["5, 0.5"]),
    ("List the roots in any order.", "-1, 2", [], ["2, -1"]),
    ("D and E lie on AB and AC, respectively. Find all lengths of DE.", "3, 8", [], ["8, 3"]),
    ("How many inches long is a plank of 2 feet?", "24", [r"24 \text{ feet}", r"24 \text{ cm}"], [r"24 \text{ in}", r"24 \text{ inches}"]),
    ("What is the wait, in minutes?", "90", [r"90 \text{ hours}"], [r"90 \text{ min}"]),
    ("How many cents does she have?", "75", [r"\$75"], [r"75 \text{ cents}"]),
    ("He walks for 2 hours. How many miles per hour is that?", "4", [], [r"4 \text{ mph}"]),
    ("The sides are in feet. How long does the walk take?", "3", [], [r"3 \text{ hours}"]),
    ("Find the coordinates of the vertex.", "(1, 2)", ["1 < x < 2"], ["x = 1, y = 2", "(1.0, 2)"]),
    ("On what interval is f negative?", "(1, 2)", ["x = 1, y = 2"], ["1 < x < 2", r"x \in (1, 2)"]),
]  # fmt: skip


def earns(response, gold, question=None):
    return compute_score("any", response, gold, {"question": question})["score"] == 1


@pytest.mark.parametrize(("question", "gold", "ruled_out", "fair"), CASES, ids=[case[0] for case in CASES])
def test_only_what_the_question_asks_for_is_paid(question, gold, ruled_out, fair):
    assert [answer for answer in ruled_out + fair if not earns(rf"\boxed{{{answer}}}", gold)] == []
    assert [answer for answer in ruled_out + fair if earns(rf"\boxed{{{answer}}}", gold, question)] == fair


@pytest.mark.parametrize(
    ("after", "is_paid"),
    [
        ("Wait, that's wrong.", False),
        ("Hmm... no, this answer is not correct.", False),
        ("\n\nBut that can't be right.", False),
        ("Actually, scratch that.", False),
        ("Oops, I made a mistake.", False),
        (r"Wait, that is wrong. No, it holds: $\boxed{5}$.", True),
        ("Wait, is that wrong? No.", True),
        ("Some say 6. That is wrong.", True),
        ("It is not hard to check.", True),
    ],
)
def test_a_box_that_the_next_sentence_takes_back_is_not_paid(after, is_paid):
    assert earns(rf"We get $\boxed{{5}}$. {after}", "5") == is_paid
