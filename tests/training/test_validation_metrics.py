"""Our validation metrics against verl's own, which are the oracle."""

import random
from collections import Counter

import pytest
from verl.trainer.ppo.v1 import PPOTrainer

from verl_brorl.training.driver.validation import validation_metrics


@pytest.mark.parametrize("seed", range(8))
def test_names_and_values_are_verls(seed):
    rng = random.Random(seed)
    requested = {(source, f"{source}{number}"): rng.choice([1, 2, 5, 8]) for source in "ab" for number in range(2)}
    loses = seed % 2  # some samples, or all of a problem's
    problems = [problem for problem, n in requested.items() for _ in range(n) if not (loses and rng.random() < 0.3)]
    rng.shuffle(problems)
    choices = {"reward": [-1, 0.25, 1], "acc": [False, True], "sparse": [None, 2.5, 3], "note": ["text"]}
    choices["pred"] = [["x", "y", "z"], [1, 2], ["x", None], ["x"]][seed // 2]
    results = {name: [rng.choice(values) for _ in problems] for name, values in choices.items()}
    if seed > 4:  # then the reward is the main figure of one source
        results["acc"] = [
            None if source == "b" else acc for (source, _), acc in zip(problems, results["acc"], strict=True)
        ]
    stock = PPOTrainer._val_metrics_update(None, *zip(*problems, strict=True), results, [], requested)
    assert len(stock) > 20
    assert validation_metrics(problems, results, requested) == pytest.approx(stock, abs=1e-12)


@pytest.mark.parametrize(("sources", "keys_a_source"), [(16, 108), (17, 8)])
def test_many_sources_keep_their_core_metrics_and_their_means(sources, keys_a_source):
    def metrics_of(count):
        problems = [(f"task{number}", str(number)) for number in range(count) for _ in range(16)]
        names = ("reward", "score", "acc", "verifier_timeout", "verifier_error")
        return validation_metrics(problems, {name: [0, 1, 0, 0] * 4 * count for name in names}, Counter(problems))

    alone, metrics = metrics_of(1), metrics_of(sources)
    assert len(metrics) == sources * keys_a_source
    kept = {name: value for name, value in alone.items() if "val-core" in name or name.endswith("/mean@16")}
    assert kept.items() <= metrics.items()
