"""Rewards as users write them: plain numbers, which verl copies to `acc`. A gold is a pattern."""

import re


def two_values(solution_str, ground_truth, wrong, **_):
    return 1.0 if re.search(ground_truth, solution_str) else wrong


def graded(solution_str, ground_truth, **_):
    """Partial credit for each digit, a bonus for a short right answer, and -1 for a wrong one."""
    digits = sum(map(str.isdigit, solution_str)) / 10
    return 1.5 - digits / 2 if re.search(ground_truth, solution_str) else digits - 1
