"""From a group's rounds to the jobs that workers run, and what the workers report of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from verl_brorl.config.settings import ExpertSettings
from verl_brorl.methods import Round
from verl_brorl.record.successes import Success
from verl_brorl.rows import TRAIN, Group, Outcome
from verl_brorl.text.cells import cell

# A job's rows are scored in one call and stored in one write. Larger jobs would save little and spread less evenly.
ROWS_PER_JOB = 64


@dataclass
class Job:
    """Some of one prompt's rollouts. The first job of a round also has its experts' places."""

    uid: str
    partition: str
    step: int
    ordinal: int  # the group's place among those started in this step; it seeds a deterministic run
    prompt: dict[str, Any]  # the dataset's row, without the expert columns
    rollouts: range
    greedy: bool = False
    is_later: bool = False  # of a retry, or of a round after its group's first
    expert_places: int = 0
    experts_only: bool = False  # no rollout takes a place that no expert fills
    expert_cell: Any = None
    teacher_cell: Any = None
    own_success: Success | None = None
    prefix_share: float = 0.0  # of a trace, which its rollouts are to continue
    prefix: list[int] = field(default_factory=list)  # once the worker has chosen it
    prompt_is_whole: bool = False  # once the worker has seen that it needed no cut


@dataclass
class WorkerReport:
    """What a rollout worker has done since its last report."""

    outcomes: list[tuple[str, Outcome]]  # of the jobs that ended, each with its group's uid
    generated: dict[str, int] = field(default_factory=dict)  # rollouts since the last report, by their group's uid
    generated_tokens: int = 0  # of those
    awaiting_reward: int = 0  # the change in the number of rollouts that wait for their reward
    rested: dict[str, str] = field(default_factory=dict)  # the servers that keep failing, each with its last error


def split_into_jobs(
    group: Group, round_: Round, prompt: dict[str, Any], ordinal: int, expert: ExpertSettings
) -> Iterator[Job]:
    """Splits a round into jobs of about equal size. A round with a prefix is one job.

    Its rollouts are numbered on from those that the group has.
    """
    greedy = group.partition == TRAIN and not prompt.get("__do_sample__", True)
    # Dataset columns go into every reward call and agent loop, which have no use for a long trace.
    left_out = {expert.key, expert.log_probs_key, "validate", "__rollout_n__", "__do_sample__"}
    shared = {name: value for name, value in prompt.items() if name not in left_out}
    places, step = round_.size or round_.experts, int(prompt["global_steps"])
    job_count = math.ceil(places / ROWS_PER_JOB)
    size = places if round_.prefix else max(math.ceil(places / job_count), round_.experts + 1)
    numbers = range(group.size, group.size + places)
    is_later = group.rounds > 0 or group.is_retry
    for first in range(0, places, size):
        job = Job(group.uid, group.partition, step, ordinal, shared, numbers[first:][:size], greedy, is_later)
        if first == 0 and (round_.experts or round_.prefix):
            job.own_success, job.prefix_share = group.own_success, round_.prefix
            job.expert_places, job.experts_only = round_.experts, not round_.size
            job.expert_cell, job.teacher_cell = cell(prompt, expert.key), cell(prompt, expert.log_probs_key)
        yield job
