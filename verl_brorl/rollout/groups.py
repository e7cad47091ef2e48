"""The bookkeeping of groups, without Ray: which jobs to start, and when a group has ended.

The driver's main thread opens groups and waits for them, while the manager's thread records what the workers report.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.files.migrations import prompt_hash
from verl_brorl.methods import PLANS, Round
from verl_brorl.methods.growth import Growth
from verl_brorl.methods.plans import planned_prefix
from verl_brorl.methods.prompt_tracker import PromptTracker
from verl_brorl.rollout.jobs import Job, WorkerReport, split_into_jobs
from verl_brorl.rows import TRAIN, VALIDATION, Group, Row
from verl_brorl.text.cells import cell
from verl_brorl.text.identity import ProblemIds

logger = logging.getLogger(__name__)


@dataclass
class _OpenGroup:
    prompt: dict[str, Any]
    ordinal: int
    jobs: int = 0
    cancelled: bool = False


class GroupTracker:
    """The groups that have been started, with their outcomes so far."""

    def __init__(self, settings: Settings, n: int, validation_n: int, start_jobs: Callable[[list[Job]], None]) -> None:
        """`start_jobs` must not block. It is called under the lock, so that no cancellation can overtake a job."""
        self.settings, self.plan = settings, PLANS[settings.plan](settings, n)
        self.growth = Growth(settings.grow, n)
        self.prompt_tracker = PromptTracker(settings)  # a trainer puts that of its checkpoint here
        self.validation_ids = ProblemIds()  # and those of its validation data
        self.groups: dict[str, Group] = {}  # in the order of their start, until a sampler takes them
        self.generated_tokens = self.awaiting_reward = 0
        self.progress = 0  # rises whenever a rollout or a job ends
        self.lock = threading.Condition()
        self._n, self._start_jobs = {TRAIN: n, VALIDATION: validation_n}, start_jobs
        self._open: dict[str, _OpenGroup] = {}
        self._ordinals: Counter[tuple[str, int]] = Counter()
        self._serials = count()
        self._rested: set[str] = set()
        self._has_changed = False
        self._error: Exception | None = None

    def open(self, prompts: Iterable[dict[str, Any]]) -> None:
        """Starts a group for each prompt, with the jobs of its first round."""
        jobs: list[Job] = []
        with self.lock:
            for prompt in prompts:
                group = self._new_group(prompt)
                uid, partition = group.uid, group.partition
                step = partition, int(prompt["global_steps"])
                self._ordinals[step] += 1
                self._open[uid] = _OpenGroup(prompt, self._ordinals[step])
                jobs += self._next_jobs(group)
            self._start_jobs(jobs)

    def restore(self, prompt: dict[str, Any], rows: list[Row]) -> None:
        """Enters a group that had ended when a checkpoint was saved, which has kept only its prompt and its rows."""
        with self.lock:
            group = self._new_group(prompt)
            group.outcome.rows, group.done = rows, True
            group.size = max((row.number + 1 for row in rows), default=0)
            group.outcome.experts["used"] = sum(row.is_expert and row.is_final for row in rows)
            if any(row.prefix_len for row in rows):
                group.outcome.prefix_share = planned_prefix(group)

    def _new_group(self, prompt: dict[str, Any]) -> Group:
        """Creates and registers the prompt's group, with its problem's id and, in training, its history."""
        uid, partition = prompt["uid"], VALIDATION if prompt.get("validate") else TRAIN
        n, source = int(prompt.get("__rollout_n__") or self._n[partition]), prompt.get("data_source", "unknown")
        domain = str(prompt.get("ability") or "other").lower()
        if partition == VALIDATION:
            problem = self.validation_ids.id_for(prompt["raw_prompt"], prompt)
        else:
            problem = self.prompt_tracker.problem_id(prompt)
        group = self.groups[uid] = Group(uid, partition, n, str(source), problem, domain=domain)
        group.serial = next(self._serials)
        group.prompt, group.index = prompt["raw_prompt"], cell(prompt, "extra_info.index")
        if partition == VALIDATION:
            group.prompt_hash = prompt_hash(prompt["raw_prompt"])
        else:
            group.dataset_row = prompt
            group.earlier_rollouts = retry.earlier_rollouts if (retry := self.growth.retries.get(uid)) else 0
            self.prompt_tracker.attach_history(group)
        return group

    def record(self, report: WorkerReport, publish: Callable[[list[Group]], None]) -> None:
        """Adds a worker's report to its groups, starts their next rounds, and publishes those that have ended.

        A group counts as done only after `publish` has told verl of it, since a sampler may then clear its key.
        """
        jobs: list[Job] = []
        ended: list[Group] = []
        with self.lock:
            for uid, rollouts in report.generated.items():
                if group := self.groups.get(uid):  # a cancelled one may be gone
                    group.generated += rollouts
            self.generated_tokens += report.generated_tokens
            self.awaiting_reward += report.awaiting_reward
            self.progress += sum(report.generated.values()) + len(report.outcomes)
            self._warn_of_rested_servers(report.rested)
            for uid, outcome in report.outcomes:
                self.groups[uid].outcome.add(outcome)
                state = self._open[uid]
                state.jobs -= 1
                if not state.jobs:
                    jobs += self._next_jobs(self.groups[uid])
                if not state.jobs:  # it has no further round
                    del self._open[uid]
                    ended.append(self.groups[uid])
            self._start_jobs(jobs)
        publish(ended)
        with self.lock:
            for group in ended:
                group.done = True
            self._has_changed |= bool(report.outcomes)
            self.lock.notify_all()

    def cancel(self, groups: Iterable[Group]) -> list[str]:
        """Marks the groups to get no further round, and returns the uids of those that still have jobs."""
        with self.lock:
            uids = [group.uid for group in groups if group.uid in self._open]
            for uid in uids:
                self._open[uid].cancelled = True
        return uids

    def fail(self, error: Exception) -> None:
        """Stores an error from another thread, so that `wait` raises it."""
        with self.lock:
            self._error = error
            self.lock.notify_all()

    def wait(self, timeout_s: float) -> None:
        """Returns once a job has ended since the last call, or after the timeout. Raises what `fail` was given."""
        with self.lock:
            self.lock.wait_for(lambda: self._has_changed or self._error, timeout_s)
            self._has_changed = False
            if self._error:
                raise self._error

    def take_rested_count(self) -> int:
        """Returns how many failing servers have been taken out of use since the last call."""
        with self.lock:
            rested, self._rested = self._rested, set()
        return len(rested)

    def _next_jobs(self, group: Group) -> list[Job]:
        """Returns the jobs of the group's next round and counts it as started, or none if the group has ended."""
        state = self._open[group.uid]
        # A round of experts alone, or one with a prefix, adds only the places that it filled.
        group.size = max([group.size, *(row.number + 1 for row in group.outcome.rows)])
        if state.cancelled or not (round_ := self._next_round(group)):
            return []
        jobs = list(split_into_jobs(group, round_, state.prompt, state.ordinal, self.settings.expert))
        group.rounds, state.jobs = group.rounds + 1, len(jobs)
        if not round_.prefix:
            group.size += round_.size
        return jobs

    def _next_round(self, group: Group) -> Round | None:
        """Returns the group's next round, or None at its end. It raises a UsageError if the plan asks for a bad one."""
        if group.partition == VALIDATION:
            return None if group.rounds else Round(group.n)
        if group.is_retry:
            return None if group.rounds else Round(self.growth.retries[group.uid].size)
        round_ = self.plan.next_round(group)
        if round_ is None and group.rounds:
            return None
        if not (round_ and self._is_valid_round(round_, group)):
            raise UsageError(
                f"brorl.plan={self.settings.plan} asked for {round_} as round {group.rounds + 1} of a group. Every "
                "group needs a first round, and a round needs at least one row. Experts need brorl.expert.key, and "
                "must fit into the round. A prefix is a share below 1, needs brorl.expert.use=prefix, and may come "
                "only in a group's last round, after its first."
            )
        return round_

    def _is_valid_round(self, round_: Round, group: Group) -> bool:
        """Says whether a round that the plan asked for can run, given the group's earlier rounds and the settings."""
        if group.outcome.prefixed:
            return False
        if round_.prefix:
            is_later_alone = group.rounds > 0 and round_.size > 1 and not round_.experts
            return is_later_alone and 0 < round_.prefix < 1 and self.settings.expert.use == "prefix"
        places = round_.size or (round_.experts if group.rounds else 0)
        most_experts = places if self.settings.trains_on_experts else 0
        return places >= 1 and 0 <= round_.experts <= most_experts

    def _warn_of_rested_servers(self, rested: dict[str, str]) -> None:
        """Warns once a step of each server that is out of use because it keeps failing."""
        for server in rested.keys() - self._rested:
            self._rested.add(server)
            logger.warning(
                "Rollout server %s keeps failing, so it gets only probes until one passes. Its last error: %s",
                *(server, rested[server]),
            )
