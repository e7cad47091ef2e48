"""A worker's side of scoring: it finds the one rollout that kills a scorer, so that the others keep their rewards."""

import asyncio
from typing import Any

from ray.exceptions import RayActorError

from verl_brorl.rollout.scorer import Fault, Reward, Turn

_DIED = Fault(
    "reward_error",
    "the reward function crashed its process, or froze it for longer than brorl.rollout.reward_timeout_s",
)


class ScorerClient:
    """No other worker uses this scorer, so holding the lock means having it to oneself."""

    def __init__(self, scorer: Any) -> None:
        self._scorer = scorer
        self._recovering = asyncio.Lock()

    async def score(self, prompt: dict[str, Any], rollouts: dict[int, list[Turn]]) -> dict[int, Reward | Fault]:
        async with self._recovering:
            pass
        try:
            return await self._scorer.score.remote(prompt, rollouts)
        except RayActorError:
            async with self._recovering:
                # Another job's call may have been the cause.
                return await self._score_alone(prompt, rollouts) or {
                    number: (await self._score_alone(prompt, {number: turns})).get(number, _DIED)
                    for number, turns in rollouts.items()
                }

    async def _score_alone(self, prompt: dict[str, Any], rollouts: dict[int, list[Turn]]) -> dict[int, Reward | Fault]:
        await self._scorer.ready.options(max_task_retries=-1).remote()
        try:
            return await self._scorer.score.remote(prompt, rollouts)
        except RayActorError:
            return {}
