"""A math reward for verl. Importing it loads neither torch, verl nor sympy."""

from verl_brorl.rewards.extraction import extract_answer
from verl_brorl.rewards.golds import gold_problem
from verl_brorl.rewards.scoring import compute_score

__all__ = ["compute_score", "extract_answer", "gold_problem"]
