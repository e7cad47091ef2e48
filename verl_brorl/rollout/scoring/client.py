"""A worker's side of scoring. When a reward actor dies or must be replaced, only the rollouts at fault are lost."""

import asyncio
import itertools
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from ray.exceptions import RayActorError

from verl_brorl.rewards.thinking import is_still_thinking
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.scoring.messages import Fault, Reward, Turn
from verl_brorl.rollout.trajectories import Trajectory
from verl_brorl.rows import TRAIN
from verl_brorl.text.chat_tokens import Context

logger = logging.getLogger(__name__)

Rollouts = dict[int, list[Turn]]
Rewards = dict[int, Reward | Fault]

_DIED = Fault(
    "reward_error",
    "the reward function crashed its process, or froze it for longer than brorl.rollout.reward_timeout_s",
)


class Unfinished:
    """Decides which responses are unfinished. A box that the model was about to take back must earn nothing."""

    def __init__(
        self, tokenizer: Any, stop_ids: set[int], response_limit: int, context: Context, cut_off_counts: bool
    ) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._response_limit, self._context, self._cut_off_counts = response_limit, context, cut_off_counts
        self.blank_id = tokenizer.eos_token_id  # reward managers decode it to nothing

    def applies_to(self, job: Job, trajectory: Trajectory) -> bool:
        """Returns whether the response never closes its thinking, or was truncated in training where that counts."""
        if self._cut_off_counts and job.partition == TRAIN and self._is_cut_off(trajectory):
            return True
        # After a tool's output, the template may open the thinking again for the last turn.
        row, fields = trajectory.rows[-1], trajectory.fields[-1]
        not_generated = np.flatnonzero(np.trim_zeros(fields["loss_mask"].numpy(), "b") == 0)
        starts, ids = row.prompt_len + np.append(0, not_generated[-1:] + 1), fields["input_ids"].numpy()
        return any(is_still_thinking(self._tokenizer, ids[:start], ids[start:]) for start in starts)

    def _is_cut_off(self, trajectory: Trajectory) -> bool:
        """Returns whether the response was truncated at the length limit.

        verl reports "completed" for these too. A response may also end by itself on the last token it has.
        """
        row = trajectory.rows[-1]
        at_limit = row.response_len >= min(self._response_limit, self._context.room(row.prompt_len))
        return at_limit and int(trajectory.turns[-1].response_ids[-1]) not in self._stop_ids


class RewardPool:
    """A worker's reward actors, which take turns. There are none if a reward model scores after sampling."""

    def __init__(self, actors: list[Any], unfinished: Unfinished, filter_metric: str | None) -> None:
        self._clients = itertools.cycle([RewardClient(actor) for actor in actors])
        self._unfinished, self._capped_extras = unfinished, {"score", "acc", filter_metric or "acc"}
        self._lowest_wrong: dict[str, Reward] = {}  # by data source, in the latest job that had a wrong response

    async def score(self, job: Job, trajectories: list[Trajectory]) -> None:
        """Sets the reward of each trajectory that has none yet, and lowers an unfinished one's to a wrong answer's."""
        unscored = {each.rows[0].number: each for each in trajectories if each.reward is None}
        rewards = await self._request_rewards(job, {number: each.turns for number, each in unscored.items()})
        for number, reward in rewards.items():
            unscored[number].reward = reward
        unfinished = [
            each for each in trajectories if isinstance(each.reward, Reward) and self._unfinished.applies_to(job, each)
        ]
        # A blank response keeps its length, which a reward manager may penalise. So one of each length is scored.
        by_length = {_last_response_len(each): each for each in unfinished if each.rows[0].number in rewards}
        blanks = await self._request_rewards(
            job, {each.rows[0].number: self._blanked_turns(each) for each in by_length.values()}
        )
        wrong = self._update_lowest_wrong(job, trajectories)
        for each in unfinished:
            blank = (
                blanks[by_length[_last_response_len(each)].rows[0].number] if each.rows[0].number in rewards else None
            )
            assert isinstance(each.reward, Reward)
            limit = blank if isinstance(blank, Reward) and not blank.is_right else wrong
            each.reward = each.reward.unfinished(limit, self._capped_extras)
            each.is_unfinished = True

    def _update_lowest_wrong(self, job: Job, trajectories: list[Trajectory]) -> Reward | None:
        """Records and returns the lowest reward of a wrong response, from the source's latest job that had one.

        It stands in for a blank's reward where that is unknown, as when an agent loop scores itself.
        """
        source = str(job.prompt.get("data_source"))
        if wrong := [
            each.reward for each in trajectories if isinstance(each.reward, Reward) and not each.reward.is_right
        ]:
            self._lowest_wrong[source] = min(wrong, key=lambda reward: reward.score)
        return self._lowest_wrong.get(source)

    async def verdict(self, job: Job, trajectory: Trajectory) -> Reward | Fault:
        """Returns the reward function's result for one trajectory, not lowered even if it is unfinished."""
        return (await self._request_rewards(job, {0: trajectory.turns}))[0]

    async def _request_rewards(self, job: Job, rollouts: Rollouts) -> Rewards:
        """Returns the rollouts' rewards from the next reward actor in turn, or none if there is no actor."""
        client = next(self._clients, None) if rollouts else None
        return await client.score(job.prompt, rollouts) if client else {}

    def _blanked_turns(self, trajectory: Trajectory) -> list[Turn]:
        """Returns the trajectory's turns with the last response replaced by as many end-of-sequence tokens."""
        *earlier, last = trajectory.turns
        return [*earlier, replace(last, response_ids=np.full_like(last.response_ids, self._unfinished.blank_id))]


def _last_response_len(trajectory: Trajectory) -> int:
    return trajectory.rows[-1].response_len


class RewardClient:
    """A worker's handle on one reward actor. No other uses it, so no new call reaches it while the lock is held."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._recovering = asyncio.Lock()
        self._in_flight: set[asyncio.Future[Rewards]] = set()
        self._replacements = 0

    async def score(self, prompt: dict[str, Any], rollouts: Rollouts) -> Rewards:
        """Returns a reward or a fault for every rollout, also if the actor dies or has to be replaced meanwhile."""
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
                        await self._restart_actor()
        return rewards

    async def _ask(self, prompt: dict[str, Any], rollouts: Rollouts) -> Rewards:
        """Sends the actor one request to score the rollouts, and tracks it as in flight until it returns."""
        call = asyncio.ensure_future(self._actor.score.remote(prompt, rollouts))
        self._in_flight.add(call)
        call.add_done_callback(self._in_flight.discard)
        return await call

    async def _score_alone(self, prompt: dict[str, Any], rollouts: Rollouts) -> Rewards:
        """Scores the rollouts while the caller keeps other jobs away.

        Returns what it has so far if the process dies.
        """
        rewards: Rewards = {}
        await self._wait_until_ready()
        while waiting := _unscored(rollouts, rewards):
            try:
                rewards |= await self._ask(prompt, waiting)
            except RayActorError:
                break
            if _unscored(rollouts, rewards):
                await self._restart_actor()
        return rewards

    async def _restart_actor(self) -> None:
        """Waits for the requests in flight, ends the actor's process, and waits until Ray has restarted it."""
        logger.warning("Replacing a reward process, because calls that timed out in it have not ended.")
        if self._in_flight:
            await asyncio.wait(self._in_flight)
        with suppress(RayActorError):
            await self._actor.retire.remote()
        self._replacements += 1
        await self._wait_until_ready()

    async def _wait_until_ready(self) -> None:
        await self._actor.ready.options(max_task_retries=-1).remote()


def _unscored(rollouts: Rollouts, rewards: Rewards) -> Rollouts:
    """Returns the rollouts that have no reward yet."""
    return {number: turns for number, turns in rollouts.items() if number not in rewards}
