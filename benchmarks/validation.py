"""The CPU time of validation's metrics, beside verl's own on the same results."""

import time
from statistics import median

import numpy as np
from verl.trainer.ppo.v1 import PPOTrainer

from verl_brorl.training.driver.validation import validation_metrics


def cpu_ms_a_prompt(measure, prompts, n):
    """The median of three runs, each on new results with the keys that our reward returns."""

    def once(seed):
        rng = np.random.default_rng([seed, prompts])
        problems = [("source", str(prompt)) for prompt in range(prompts) for _ in range(n)]
        right = (rng.random(len(problems)) < rng.random(prompts).repeat(n)).astype(float).tolist()
        results = dict.fromkeys(["reward", "score", "acc"], right)
        results |= dict.fromkeys(["verifier_timeout", "verifier_error"], [0.0] * len(problems))
        start = time.process_time()
        measure(problems, results, dict.fromkeys(problems, n))
        return 1000 * (time.process_time() - start) / prompts

    return median(map(once, range(3)))


def stock(problems, results, requested):
    return PPOTrainer._val_metrics_update(None, *zip(*problems, strict=True), results, [], requested)


def report():
    for n, prompts in (16, 20), (512, 2):
        theirs = cpu_ms_a_prompt(stock, prompts, n)
        few, many = (cpu_ms_a_prompt(validation_metrics, count, n) for count in (50, 500))
        print(
            f"validation, n = {n}: stock {theirs:.0f}, plugin {many:.2f} ms a prompt, {theirs / many:.0f} times less;"
        )
        print(f"  ten times the prompts take {10 * many / few:.1f} times as long")
