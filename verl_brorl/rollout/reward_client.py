"""A worker's side of scoring. When a reward actor dies or must be replaced, only the rollouts at fault are lost."""

import asyncio
import itertools
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from ray.exceptions import RayActorError

from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.results import Fault, Reward
from verl_brorl.rollout.reward_input import Turn
from verl_brorl.rollout.trajectory import Trajectory
from verl_brorl.rollout.unfinished import Unfinished

logger = logging.getLogger(__name__)

Rollouts = dict[int, list[Turn]]
Rewards = dict[int, Reward | Fault]

_DIED = Fault(
    "reward_error",
    "the reward function crashed its process, or froze it for longer than brorl.rollout.reward_timeout_s",
)


class RewardPool:
    """A worker's reward actors, which take turns. There are none if a reward model scores after sampling."""

    def __init__(self, actors: list[Any], unfinished: Unfinished, filter_metric: str | None) -> None:
        self._clients = itertools.cycle([RewardClient(actor) for actor in actors])
        self._unfinished, self._deciding = unfinished, {"score", "acc", filter_metric or "acc"}

    async def score(self, job: Job, trajectories: list[Trajectory]) -> None:
        """Gives a reward to each that its agent loop left without one. An unfinished one earns nothing."""
        unscored = {each.rows[0].number: each for each in trajectories if each.reward is None}
        rewards = await self._ask(job, {number: each.turns for number, each in unscored.items()})
        for number, reward in rewards.items():
            unscored[number].reward = reward
        unfinished = [
            each for each in trajectories if isinstance(each.reward, Reward) and self._unfinished.applies_to(job, each)
        ]
        # A blank response keeps its length, which a reward manager may penalise. So one of each length is scored.
        by_length = {_length(each): each for each in unfinished if each.rows[0].number in rewards}
        blanks = await self._ask(job, {each.rows[0].number: self._blank(each) for each in by_length.values()})
        for each in unfinished:
            blank = blanks[by_length[_length(each)].rows[0].number] if each.rows[0].number in rewards else None
            assert isinstance(each.reward, Reward)
            each.reward = each.reward.unfinished(blank if isinstance(blank, Reward) else None, self._deciding)
            each.is_unfinished = True

    async def _ask(self, job: Job, rollouts: Rollouts) -> Rewards:
        client = next(self._clients, None) if rollouts else None
        return await client.score(job.prompt, rollouts) if client else {}

    def _blank(self, trajectory: Trajectory) -> list[Turn]:
        *earlier, last = trajectory.turns
        return [*earlier, replace(last, response_ids=np.full_like(last.response_ids, self._unfinished.blank_id))]


def _length(trajectory: Trajectory) -> int:
    return trajectory.rows[-1].response_len


class RewardClient:
    """No other worker uses this actor, so holding the lock means that no new call reaches it."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._recovering = asyncio.Lock()
        self._in_flight: set[asyncio.Future[Rewards]] = set()
        self._replacements = 0

    async def score(self, prompt: dict[str, Any], rollouts: Rollouts) -> Rewards:
        rewards: Rewards = {}
        while waiting := _unscored(rollouts, rewards):
            async with self._recovering:
                replacements = self._replacements
            try:
                rewards |= await self._ask(prompt, waiting)
            except RayActorError:
                async with self._recovering:
                    # Another job's call may have been the cause.
                    rewards |= await self._score_alone(prompt, waiting)
                    for number, turns in _unscored(rollouts, rewards).items():
                        rewards |= await self._score_alone(prompt, {number: turns}) or {number: _DIED}
            if _unscored(rollouts, rewards):
                async with self._recovering:
                    if replacements == self._replacements:  # otherwise another job has replaced it meanwhile
                        await self._replace()
        return rewards

    async def _ask(self, prompt: dict[str, Any], rollouts: Rollouts) -> Rewards:
        call = asyncio.ensure_future(self._actor.score.remote(prompt, rollouts))
        self._in_flight.add(call)
        call.add_done_callback(self._in_flight.discard)
        return await call

    async def _score_alone(self, prompt: dict[str, Any], rollouts: Rollouts) -> Rewards:
        """Returns what it has so far if the process dies."""
        rewards: Rewards = {}
        await self._ready()
        while waiting := _unscored(rollouts, rewards):
            try:
                rewards |= await self._ask(prompt, waiting)
            except RayActorError:
                break
            if _unscored(rollouts, rewards):
                await self._replace()
        return rewards

    async def _replace(self) -> None:
        logger.warning("Replacing a reward process, because calls that timed out in it have not ended.")
        if self._in_flight:
            await asyncio.wait(self._in_flight)
        with suppress(RayActorError):
            await self._actor.retire.remote()
        self._replacements += 1
        await self._ready()

    async def _ready(self) -> None:
        await self._actor.ready.options(max_task_retries=-1).remote()


def _unscored(rollouts: Rollouts, rewards: Rewards) -> Rollouts:
    return {number: turns for number, turns in rollouts.items() if number not in rewards}
