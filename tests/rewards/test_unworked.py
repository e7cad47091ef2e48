"""Model-labelled answers that all have the gold's value. Only the question says which of them have done the work."""

# ruff: noqa: E501

import pytest

from verl_brorl.rewards import compute_score

# A question, its gold, answers that leave the work undone, and fair ones.
CASES = [
    ("Compute $417^2-383^2$.", "27200", ["417^2-383^2", "417^2-383^2+7-7", r"34 \cdot 800", "x = 417^2-383^2"], ["27,200", "417^2-383^2 = 27200", r"2.72 \times 10^4"]),
    ("((-1 + 2 + 9 * 5) - (-2 + -4 * 2)) =", "56", ["((-1 + 2 + 9 * 5) - (-2 + -4 * 2))", "46 + 10"], ["56.0"]),
    ("What is 417 squared minus 383 squared?", "27200", ["417^2-383^2", "(417-383)(417+383)"], ["27200"]),
    ("What is the square root of 144?", "12", [r"\sqrt{144}"], [r"12 \text{ units}"]),
    ("What is 15% of 80?", "12", [r"0.15 \times 80"], ["12"]),
    ("Share 144 apples among 12 boys. How many does each get?", "12", [r"\frac{144}{12}"], [r"12 \text{ apples}"]),
    ("Compute $2^{10}$.", "1024", ["2^{10}", "4^5"], ["1,024"]),
    ("In how many ways can 10 coins fall?", "1024", [], ["2^{10}"]),
    ("How many teams of 3 do 10 people allow?", "120", [], [r"\binom{10}{3}", r"\frac{10!}{3! \cdot 7!}"]),
    ("What is the probability that two dice with 6 sides agree?", r"\frac{1}{6}", [], [r"\frac{6}{36}", "1/6"]),
    ("Find the largest n.", "1023", [], ["2^{10} - 1"]),
    (r"Simplify $\frac{6}{8}$.", r"\frac{3}{4}", [r"\frac{6}{8}", "12/16"], ["3/4", "0.75"]),
    (r"Simplify $\sqrt{18}$.", r"3\sqrt{2}", [r"\sqrt{18}", r"\sqrt{9 \cdot 2}"], [r"\sqrt2 \cdot 3"]),
    (r"Simplify $\frac{1}{\sqrt{2}}$.", r"\frac{\sqrt2}{2}", [r"\frac{1}{\sqrt2}"], [r"\frac12 \sqrt2"]),
    ("Find the side of the square.", r"\frac{\sqrt2}{2}", [], [r"\frac{1}{\sqrt2}"]),
    ("Factor x^2 - 1.", "(x-1)(x+1)", ["x^2-1", "-1 + x^2"], ["(x+1)(x-1)"]),
    ("Expand $(x+1)^2$.", "x^2+2x+1", ["(x+1)^2", "(x+1)(x+1)"], ["1 + 2x + x^2"]),
    (r"Evaluate \[ |-5| \]", "5", ["|-5|"], ["+5"]),
    (r"Find $\sin 30^\circ$.", r"\frac12", [r"\sin 30^\circ", r"\cos\frac{\pi}{3}"], ["0.5"]),
    ("Write 0.75 as a fraction.", r"\frac34", ["0.75"], ["3/4"]),
    (r"Convert $45^\circ$ to radians.", r"\frac{\pi}{4}", [r"45^\circ"], [r"\pi/4"]),
    (r"A coin shows heads with chance $\frac12$. And tails?", "0.5", [], [r"\frac12", r"50\%"]),
    ("A shirt costs $20 and a hat $5. What do both cost?", "25", ["20 + 5"], [r"\$25"]),
    ("How many live in a town of 2000 houses?", "2000000", [], ["2 million"]),
]  # fmt: skip


def earns(answer, gold, question=None):
    return compute_score("any", rf"\boxed{{{answer}}}", gold, {"question": question})["score"] == 1


@pytest.mark.parametrize(("question", "gold", "undone", "fair"), CASES, ids=[case[0] for case in CASES])
def test_only_an_answer_that_has_done_the_work_is_paid(question, gold, undone, fair):
    assert [answer for answer in undone + fair if not earns(answer, gold)] == []
    assert [answer for answer in undone + fair if earns(answer, gold, question)] == fair
