"""Simulates a step's rollouts and its wall time on GPUs, with the plugin's own growth and real pass rates and lengths.

Each file is JSON Lines, as BoInf (github.com/jkomiyama/BoInf-code-publish) publishes them: a problem's `gold_answer`,
and `all_answers` as pairs of an answer and its tokens. benchmarks/README.md gives the assumptions and the results.
"""

import argparse
import heapq
import json
import random
from collections import Counter, deque
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean

from verl_brorl.config.recipes import method_values
from verl_brorl.config.settings import GrowSettings, Settings
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import Outcome, Row

PROMPTS = 512
SLOTS_A_GPU = 256
ITERATION_S, CACHED_TOKEN_S = 6e-3, 11.5e-9  # a decoding iteration, and what each token in a GPU's cache adds to it
PREFILL_TOKENS_A_S, TRAINED_TOKENS_A_S = 40_000, 8_000  # on each GPU
SWITCH_S = 10.0
OLDEST_STEPS = 8  # verl's max_off_policy_threshold, at which the async modes wait for a group


class Cluster:
    """Servers that share their load evenly. Each iteration adds one token to every rollout that has a slot."""

    def __init__(self, gpus, problems, n, grow, is_async):
        self.oldest_steps = OLDEST_STEPS if is_async else 1
        self.gpus, self.problems, self.rng, self.uids = gpus, problems, random.Random(0), count()
        self.tracker = GroupTracker(Settings(grow=grow), n, 1, self._submit)
        self.seconds, self.iteration, self.cached = 0.0, 0, 0
        self.waiting, self.running, self.ended, self.started_in = deque(), [], [], {}

    def open(self, step):
        prompts = self.tracker.growth.start_retries() + [
            {"uid": str(next(self.uids)), "raw_prompt": [], "global_steps": step, "samples": samples}
            for samples in self.rng.choices(self.problems, k=PROMPTS)
        ]
        self.started_in |= {prompt["uid"]: step for prompt in prompts}
        self.tracker.open(prompts)

    def _submit(self, jobs):
        for job in jobs:
            outcome = Outcome()
            for number in job.rollouts:
                correct, length = self.rng.choice(job.prompt["samples"])
                row = Row(job.uid, number, 0, 0, length, length, 2, 0, 0, 0, correct=correct, is_later=job.is_later)
                self.waiting.append((row, job, outcome))

    def end_one_rollout(self):
        while self.waiting and len(self.running) < SLOTS_A_GPU * self.gpus:
            row, job, outcome = self.waiting.popleft()
            heapq.heappush(self.running, (self.iteration + row.response_len, row.key, row, job, outcome))
        rollouts = len(self.running)
        end, _, row, job, outcome = heapq.heappop(self.running)
        tokens, self.iteration = end - self.iteration, end
        self.seconds += tokens * (ITERATION_S + CACHED_TOKEN_S * (self.cached + rollouts * tokens / 2) / self.gpus)
        self.cached += rollouts * tokens - row.response_len
        outcome.rows.append(row)
        if len(outcome.rows) == len(job.rollouts):
            self.tracker.record(WorkerReport([(job.uid, outcome)]), self._publish)

    def _publish(self, groups):
        self.ended += [group for group in groups if not group.is_retry]

    def take_batch(self, step):
        """As verl does: the oldest new groups that have ended, once there are enough and none is overdue.

        The retries that have ended come beside them. In `sync` mode, every group is overdue at once.
        """
        groups = self.tracker.groups
        overdue = [groups[uid] for uid, start in self.started_in.items() if step - start + 1 >= self.oldest_steps]
        while len(self.ended) < PROMPTS or not all(group.done for group in overdue):
            self.end_one_rollout()
        self.ended.sort(key=lambda group: self.started_in[group.uid])
        batch = self.ended[:PROMPTS] + [group for group in groups.values() if group.is_retry and group.done]
        del self.ended[:PROMPTS]
        ages = [step - self.started_in.pop(groups.pop(group.uid).uid) for group in batch]
        self.tracker.growth.plan_retries(batch, PROMPTS)
        return batch, max(ages)


def _trained_tokens(group, grow):
    kinds = Counter(row.correct for row in group.outcome.rows)
    if not grow.train_rows:
        return sum(row.response_len for row in group.outcome.rows)
    shares = {kind: min(1, grow.train_rows / rows) * (len(kinds) == 2) for kind, rows in kinds.items()}
    return sum(shares[row.correct] * row.response_len for row in group.outcome.rows)


def simulate(problems, gpus, n, grow, is_async, steps):
    """Means over the second half of the steps, by when retries come at a steady rate."""
    cluster, figures = Cluster(gpus, problems, n, grow, is_async), []
    if is_async:  # verl keeps one batch ahead
        cluster.open(1)
    for step in range(1, steps + 1):
        # After a pause the servers have lost their caches, and read the unfinished responses again.
        cluster.seconds = cluster.cached / PREFILL_TOKENS_A_S / gpus
        cluster.open(step)
        batch, age = cluster.take_batch(step)
        training = SWITCH_S + sum(_trained_tokens(group, grow) for group in batch) / TRAINED_TOKENS_A_S / gpus
        mixed = sum(len({row.correct for row in group.outcome.rows}) == 2 for group in batch) / PROMPTS
        figures.append((cluster.seconds, cluster.seconds + training, 100 * mixed, age))
    return [fmean(column) for column in zip(*figures[steps // 2 :], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    adaptive = GrowSettings(
        **{
            key.rpartition(".")[2]: value
            for key, value in method_values("adaptive").items()
            if key.startswith("brorl.grow.")
        }
    )
    arms = {
        "N = 8": (8, GrowSettings(), False, 20),
        "N = 512": (512, GrowSettings(), False, 2),
        "adaptive": (8, adaptive, False, 40),
        "adaptive, budget 1": (8, replace(adaptive, budget=1), False, 40),
        "N = 8, async": (8, GrowSettings(), True, 20),
        "adaptive, async": (8, adaptive, True, 40),
    }
    print("file | GPUs | arm | generation, s | step, s | mixed groups, % | age of the oldest group, steps")
    for file in parser.parse_args().files:
        records = map(json.loads, file.read_text().splitlines())
        problems = [[(answer == each["gold_answer"], size) for answer, size in each["all_answers"]] for each in records]
        for gpus in (8, 64):
            for name, arm in arms.items():
                generation, step, mixed, age = simulate(problems, gpus, *arm)
                print(f"{file.stem} | {gpus} | {name} | {generation:,.0f} | {step:,.0f} | {mixed:.1f} | {age:.1f}")


if __name__ == "__main__":
    main()
