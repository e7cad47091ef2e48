"""Sums of two numbers, from Reasoning Gym's `chain_sum`, for the pretrained model. No answer can be guessed."""

from benchmarks.study.puzzles import Puzzles


class Sums(Puzzles):
    name, pool = "sums", 2048
    tasks = ("chain_sum",)
    options = (("min_terms", 2), ("max_terms", 2), ("min_digits", 2), ("max_digits", 3))


SUMS = Sums()
