"""Rewards for verl, one for each domain. Importing them loads neither torch, verl nor sympy."""

from verl_brorl.rewards.math.extraction import extract_answer
from verl_brorl.rewards.math.reward import gold_problem
from verl_brorl.rewards.scoring import compute_score

__all__ = ["compute_score", "extract_answer", "gold_problem"]
