"""Published solutions and verdicts. The data is not part of the repository."""

import json
import random
import re
from pathlib import Path

import pandas as pd
import pytest

from support.mutations import mutations
from verl_brorl.rewards import compute_score

DATA = Path(__file__).parents[3] / "shared" / "data"


def rows(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in {DATA}")
    with (DATA / name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def earns(response, gold, question=None):
    return compute_score("any", response, gold, {"question": question})["score"] == 1


def test_math500_solutions_earn_their_gold():
    assert [row for row in rows("math500.jsonl") if not earns(row["solution"], row["answer"], row["problem"])] == []


@pytest.mark.costly
def test_a_math500_questions_longest_formula_is_paid_only_where_it_is_the_answer():
    def longest(question):
        return max(
            re.findall(r"\$\$?(.+?)\$|\\\[(.+?)\\\]", question, re.S) or [""], key=lambda pair: len("".join(pair))
        )

    copies = [("".join(longest(row["problem"])), row["answer"], row["problem"]) for row in rows("math500.jsonl")]
    assert [copy for copy, gold, question in copies if earns(f"\\boxed{{{copy}}}", gold, question)] == [r"\sqrt{53}"]


def test_gsm8k_solutions_earn_their_gold():
    solutions = [row["answer"] for row in rows("gsm8k_test.jsonl")]
    assert sum(earns(solution, solution.split("#### ")[1]) for solution in solutions) == 1319


def test_qwen_verdicts_differ_only_where_qwen_missed_a_thousands_separator():
    differences = [
        (row["gt"], verdict)
        for row in rows("qwen25math_cot_100x8.jsonl")
        for response, verdict in zip(row["response"], row["score"], strict=True)
        if earns(response, row["gt"], row["question"]) != verdict
    ]
    assert differences == [("10{,}000", False)]


@pytest.mark.slow
def test_a_changed_gold_is_paid_only_where_its_value_is_the_same():
    golds = [row["answer"] for row in rows("math500.jsonl")] + [row["gt"] for row in rows("qwen25math_cot_100x8.jsonl")]
    golds += [row["answer"].split("#### ")[1] for row in rows("gsm8k_test.jsonl")]
    golds += [row["ground_truth"] for row in pd.read_parquet(DATA / "deepscaler_sub_verl.parquet").reward_model]
    golds += [str(row["gold_answer"]) for path in DATA.glob("pass_rates/*") for row in rows(path)]
    rng = random.Random(0)
    paid = [
        wrong for gold in sorted(set(golds)) for wrong in mutations(gold, rng) if earns(f"\\boxed{{{wrong}}}", gold)
    ]
    assert paid == [r"(-1)^{\lceil n/2 \rceil+1} 2 \lceil \frac{n}{2} \rceil"]  # for an exponent that ends in -1
