"""Runs of a model whose skill is a known function of its cost, as histories, as logs and as stock verl's dumps."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from verl_brorl.analysis.costs import GENERATED
from verl_brorl.analysis.report import compare
from verl_brorl.analysis.runs import Run
from verl_brorl.run_log import History, ProblemCount, Step

QWEN = "system\nYou are a helpful assistant.\nuser\n{}\nassistant\n"  # as verl decodes it, without special tokens


@dataclass(frozen=True)
class Trial:
    """Both methods climb the same curve, from about 25% to 55%. The second gains `gap` in its logits on top."""

    seeds: int = 3
    problems: int = 30
    samples: int = 16
    validations: int = 10  # after the one at step 0
    gap: float = 0.0
    seed_spread: float = 0.1  # of a run's logits

    def compare(self, rng):
        """Returns the comparison, and the true difference in pass@1 at the cost at which it was made."""
        ease, pace = rng.normal(-1.5, 2, self.problems), rng.uniform(0.15, 1)

        def rates(cost, gain):
            return expit(ease + (2 + gain) * (1 - np.exp(-cost / 1e6 / pace)))

        runs = []
        for method, gap in ("control", 0), ("treated", self.gap):
            steps = rng.integers(self.validations, 2 * self.validations)
            total = 1e6 * rng.uniform(1, 1.6)
            for seed in range(self.seeds):
                costs = rng.normal(total / steps, 0.05 * total / steps, steps).round()
                gain, spent = gap + rng.normal(0, self.seed_spread), np.cumsum([0, *costs])
                history = History({step: Step(1, int(cost), 1, None) for step, cost in enumerate(costs, 1)})
                for step in np.linspace(0, steps, self.validations + 1).round().astype(int).tolist():
                    right = rng.binomial(self.samples, rates(spent[step], gain)).tolist()
                    history.validations[step] = [
                        ProblemCount("s", str(n), self.samples, c) for n, c in enumerate(right)
                    ]
                runs.append(Run(f"{method}{seed}", history, group=method))
        comparison = compare(runs, GENERATED)
        budget = comparison.readings.cheapest.spent
        return comparison, (rates(budget, self.gap) - rates(budget, 0)).mean()

    def outcomes(self, count, seed=0):
        """Returns each pair's verdict on pass@1, and the mean true difference."""
        rng = np.random.default_rng(seed)
        pairs = [(each.result("treated", 1).verdict, truth) for each, truth in map(self.compare, [rng] * count)]
        return [verdict for verdict, _ in pairs], np.mean([truth for _, truth in pairs])


def dump(folder, step, scores, *, template=QWEN, has_uid=True, is_validation=False, output="It is so."):
    """Writes a step as verl does. `scores` has, by question, each rollout's score or the reward's whole dict."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, f"{step}.jsonl").open("w", encoding="utf-8") as file:
        for question, group in scores.items():
            question, gold = question if isinstance(question, tuple) else (question, "1")
            uid = uuid.uuid4()
            for number, reward in enumerate(group):
                row = {"input": template.format(question), "output": output, "gts": gold, "step": step}
                row |= reward if isinstance(reward, dict) else {"score": reward}
                row |= {"reward": row["score"]} if is_validation else {}
                row = {"uid": f"{uid}_{number}_0"} | row if has_uid else row
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
