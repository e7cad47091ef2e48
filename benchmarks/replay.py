"""A real run's pass rates, replayed through the package's growth, record and choice of prompts.

    python benchmarks/replay.py acc_step_500.json

The file is One-Shot-RLVR's: for each prompt, its pass rate at each visit of a run of 500 steps.
"""

import argparse
import json
from collections import Counter
from itertools import count, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from verl_brorl.config.settings import Settings
from verl_brorl.methods.prompt_tracker import PromptTracker
from verl_brorl.record.successes import Success
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import Outcome, Row, StepReport

N, PROMPTS, STEPS, WINDOW, RARE, SEEDS = 8, 128, 500, 15, 0.05, 3
GROWTH, OWN = {"grow": {"max_n": 512}}, {"expert": {"own": True}}
SKIPPING = {"revisit": {"solved": 0.5, "unsolved": 0.5}}
RULES = {
    "N = 8": {},
    "N = 8, skipping": SKIPPING,
    "`adaptive`": GROWTH,
    "`adaptive`, skipping solved prompts": GROWTH | {"revisit": {"solved": 0.5}},
    "`adaptive`, skipping": GROWTH | SKIPPING,
    "`adaptive`, own successes": GROWTH | OWN,
    "`adaptive`, own successes, skipping": GROWTH | OWN | SKIPPING,
}


def chances(visits):
    """At each step, the mean of the visits around it. A prompt's visits are spread evenly over the run."""
    middles = (np.arange(STEPS) * len(visits) // STEPS).tolist()
    return [fmean(visits[max(0, middle - WINDOW // 2) : middle + WINDOW // 2 + 1]) for middle in middles]


def outcome_of(job, chance, rng):
    is_expert = job.experts_only
    rights = [True] * len(job.rollouts) if is_expert else (rng.random(len(job.rollouts)) < chance).tolist()
    rows = [
        Row(job.uid, number, 0, 1, 1, 1, 2, 0, 0, 0, correct=right, is_later=job.is_later, is_expert=is_expert)
        for number, right in zip(job.rollouts, rights, strict=True)
    ]
    first_right = next((row.number for row in rows if row.correct and not is_expert), None)
    return Outcome(rows, success=None if first_right is None else (first_right, Success("")))


def replay(rates, settings, seed):
    jobs, rng, totals, uids = [], np.random.default_rng(seed), Counter(), map(str, count())
    tracker = GroupTracker(settings, N, 1, jobs.extend)
    prompt_tracker = tracker.prompt_tracker = PromptTracker(settings, seed)
    order = (index for _ in count() for index in rng.permutation(len(rates)).tolist())
    data = ({"raw_prompt": str(index), "extra_info": {"index": index}, "global_steps": 0} for index in order)
    for step in range(STEPS):
        tracker.open(tracker.growth.start_retries())
        tracker.open(
            prompt | {"uid": next(uids)} for prompt in islice(filter(prompt_tracker.should_sample, data), PROMPTS)
        )
        while started := jobs[:]:
            jobs.clear()
            found = [(job.uid, outcome_of(job, rates[job.prompt["extra_info"]["index"], step], rng)) for job in started]
            tracker.record(WorkerReport(found), lambda ended: None)
        groups = [tracker.groups.pop(uid) for uid in list(tracker.groups)]
        tracker.growth.plan_retries(groups, PROMPTS)
        prompt_tracker.record_step(step + 1, groups, report := StepReport({}, None, 0, 0))
        for group in groups:
            is_useful = len({row.correct for row in group.outcome.rows}) > 1
            totals.update(rollouts=len(group.outcome.rollouts), useful=is_useful)
            totals.update(rare=bool(is_useful and rates[group.index, step] < RARE))
        truth = rates[:, step].mean()
        totals.update(drawn_error=abs(report.visits["right"].sum() / report.visits["samples"].sum() - truth))
        totals.update(record_error=abs(prompt_tracker.record.accuracy() - truth))
    per_rollouts = [1000 * totals[name] / totals["rollouts"] for name in ("useful", "rare")]
    errors = [100 * totals[name] / STEPS for name in ("drawn_error", "record_error")]
    return *per_rollouts, 100 * totals["useful"] / (STEPS * PROMPTS), *errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    rates = np.array([chances(visits) for visits in json.loads(parser.parse_args().file.read_text()).values()])
    print("| rule | useful groups per 1,000 rollouts | of those, rare | useful share of groups | ", end="")
    print("error of the step's accuracy | error of the record's |\n| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, keys in RULES.items():
        figures = np.mean([replay(rates, Settings(**keys), seed) for seed in range(SEEDS)], axis=0)
        print("| {} | {:.1f} | {:.1f} | {:.0f}% | {:.1f} | {:.1f} |".format(name, *figures), flush=True)


if __name__ == "__main__":
    main()
