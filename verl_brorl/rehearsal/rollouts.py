"""The miniature's rollouts: short ones, through the user's agent loop and reward, with verdicts that make an update.

A random model solves nothing. So in training, once the reward has scored a job, some rollouts are declared right.
"""

import asyncio
import dataclasses
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from verl.experimental.agent_loop import AgentLoopOutput
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.replica import TokenOutput

from verl_brorl.cheats.trial import Attempt, Payment, Row, Trial
from verl_brorl.config.derived import filter_metric, uses_our_reward
from verl_brorl.cpu.replica import CpuReplica, register_rollout
from verl_brorl.cpu.server import CpuServer
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal import observations, rewards
from verl_brorl.rehearsal.miniature import MANAGER_VARIABLE, PROMPTS, TOKENS
from verl_brorl.rollout.experts import Candidate, ExpertRows
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.manager import LargeNRolloutManager
from verl_brorl.rollout.prefixes import Prefixes
from verl_brorl.rollout.scoring.client import RewardPool
from verl_brorl.rollout.scoring.messages import Fault, Reward
from verl_brorl.rollout.trajectories import Trajectory
from verl_brorl.rollout.worker import RolloutWorker
from verl_brorl.rows import TRAIN, Outcome
from verl_brorl.text.prompts import with_question
from verl_brorl.text.traces import TraceEncoder

_CPU_SAMPLING_PARAMS = ("temperature", "top_p", "top_k", "logprobs", "seed", "stop_token_ids")
_CHEATS_LIMIT_S = 120


class BriefServer(CpuServer):
    """A CPU server that ends each turn early, so that the command's own length limits can stay. It sees no video."""

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **media: Any
    ) -> TokenOutput:
        """Samples a response of a few tokens, and ignores the parameters that the CPU server lacks."""
        params = {name: value for name, value in sampling_params.items() if name in _CPU_SAMPLING_PARAMS}
        limit = min(TOKENS, sampling_params.get("max_tokens") or TOKENS)
        images = {name: media.get(name) for name in ("image_data", "mm_processor_kwargs")}
        return await super().generate(prompt_ids, params | {"max_tokens": limit}, request_id, **images)


class BriefReplica(CpuReplica):
    server_class = BriefServer


register_rollout("rehearsal", BriefReplica)


class BriefExperts(ExpertRows):
    """Expert traces that are measured and scored whole, but of which only the start is trained on."""

    def _trajectory_to_train_on(
        self, job: Job, prompt_only_output: AgentLoopOutput, candidate: Candidate, scored: Trajectory
    ) -> Trajectory:
        """Returns the scored expert trajectory, cut to its first few tokens."""
        log_probs = candidate.teacher_log_probs and candidate.teacher_log_probs[:TOKENS]
        start = Candidate(candidate.token_ids[:TOKENS], candidate.mask[:TOKENS], candidate.num_turns, log_probs)
        brief = self._build_trajectory(job, scored.rows[0].number, prompt_only_output, start)
        return dataclasses.replace(scored, rows=brief.rows, fields=brief.fields)


class BriefPrefixes(Prefixes):
    async def choose(self, job: Job, outcome: Outcome) -> list[int]:
        """Returns the first few tokens of the prefix that a real run would choose."""
        return (await super().choose(job, outcome))[:TOKENS]


class WatchedRewards(RewardPool):
    """A reward pool that records which rollouts needed the reward function. An agent loop may score its own."""

    def __init__(self, pool: RewardPool) -> None:
        self._pool = pool
        self.asked: set[str] = set()

    async def score(self, job: Job, trajectories: list[Trajectory]) -> None:
        """Scores the trajectories, and records which of them had no reward yet."""
        self.asked |= {each.rows[0].key for each in trajectories if each.reward is None}
        await self._pool.score(job, trajectories)

    async def verdict(self, job: Job, trajectory: Trajectory) -> Reward | Fault:
        return await self._pool.verdict(job, trajectory)


class Worker(RolloutWorker):
    _rewards: WatchedRewards

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        generator, self._rewards = self._generator, WatchedRewards(self._rewards)
        self._experts = self._experts and BriefExperts(generator, self._rewards)
        self._prefixes = self._prefixes and BriefPrefixes(generator, self._rewards)
        self._encoder = TraceEncoder(generator.tokenizer, generator.model_config.generation_config)
        self._right_at = generator.config.brorl.right_at
        self._overwritten = {"score", "acc", filter_metric(generator.config) or "acc"}

    async def _generate(self, job: Job, outcome: Outcome) -> list[Trajectory]:
        """Generates and scores a job's rollouts, forces verdicts that give a gradient, and tests the reward if asked.

        Of each four groups, two are mixed, and two fail at first. The last gets no late expert, so it grows.
        """
        if (job.experts_only or job.prefix_share) and job.ordinal % PROMPTS == 0:
            return []
        if job.experts_only and job.own_success and job.expert_cell is None:  # it was only declared right
            return []
        job.prompt = dict(job.prompt)  # the group's other jobs may share it
        traces, common_golds = (job.prompt.pop(name, None) for name in (rewards.TRACES, rewards.COMMON_GOLDS))
        trajectories = await super()._generate(job, outcome)
        if outcome.first_fault:
            raise UsageError(f"On a row of {job.prompt.get('data_source')}, {outcome.first_fault}")
        if outcome.experts:
            observations.record(observations.ExpertPlaces(dict(outcome.experts)))
        rollouts = [each for each in trajectories if not each.rows[0].is_expert]
        for rollout in rollouts:
            reward = _require_reward(job, rollout.reward)
            if job.partition == TRAIN:
                is_right = rollout is rollouts[-1] and (job.is_later or job.ordinal % 2 == 1)
                rollout.reward = self._force_verdict(reward, is_right)
        if traces is not None:
            await self._try_reward(job, rollouts[0], traces, common_golds)
        return trajectories

    def _force_verdict(self, reward: Reward, is_right: bool) -> Reward:
        """Returns the reward changed to count as right or as wrong, as `is_right` says.

        A wrong rollout keeps the reward's own score, so that the estimator meets a negative one here too.
        """
        if not (is_right or reward.is_right):
            return reward
        score = max(reward.score + 1, self._right_at) if is_right else reward.score - 1
        return Reward(score, reward.info | dict.fromkeys(self._overwritten & reward.info.keys(), score), is_right)

    async def _try_reward(
        self, job: Job, rollout: Trajectory, traces: list[str], common_golds: list[str] | None
    ) -> None:
        """Scores wrong answers, the row's traces and its ground truth, and records the results.

        With `common_golds`, it tries the cheats too.
        """
        source, cache = str(job.prompt.get("data_source")), dict[str, Reward | Fault | None]()
        if rollout.rows[0].key not in self._rewards.asked:
            observations.record(observations.RewardTrial(source, wrong=None))
            return

        async def score_texts(texts: list[str]) -> list[Reward | Fault | None]:
            """Returns each text's reward as a response to this prompt. Each distinct text is scored once."""
            new = [text for text in dict.fromkeys(texts) if text not in cache]
            answers = [self._trajectory_from_text(job, rollout, number, text) for number, text in enumerate(new)]
            await self._rewards.score(job, answers)
            cache.update(zip(new, (each.reward for each in answers), strict=True))
            return [cache[text] for text in texts]

        async def best_reward(texts: list[str]) -> Reward | None:
            """Returns the highest reward of these texts, or None if there are none."""
            results = [_require_reward(job, each) for each in await score_texts(texts)]
            return max(results, key=lambda reward: reward.score, default=None)

        wrong, trace = await best_reward(rewards.WRONG_ANSWERS), await best_reward(traces)
        gold = await best_reward(rewards.right_answers(source, rewards.get_ground_truth(job.prompt)))
        assert wrong
        scores = [reward and reward.score for reward in (trace, gold)]
        is_unreadable = uses_our_reward(self._generator.config) and bool(wrong.info.get("verifier_error"))
        observations.record(observations.RewardTrial(source, wrong.score, wrong.is_right, *scores, is_unreadable))  # type: ignore[arg-type,call-arg]
        if common_golds is not None:
            await _try_cheats(job, list(common_golds), score_texts)

    def _trajectory_from_text(self, job: Job, rollout: Trajectory, number: int, text: str) -> Trajectory:
        """Returns a trajectory with the rollout's prompt, and `text` as its response."""
        turn = rollout.turns[-1]
        ids = self._encoder.encode(prompt_ids := turn.prompt_ids.tolist(), text)
        output = AgentLoopOutput(
            prompt_ids=prompt_ids,
            response_ids=ids,
            response_mask=[1] * len(ids),
            num_turns=turn.num_turns,
            metrics={},
            extra_fields=dict(turn.extra_fields),
        )
        return self._generator.text_trajectory(job, number, [output])


async def _try_cheats(
    job: Job, common_golds: list[str], score_texts: Callable[[list[str]], Awaitable[list[Reward | Fault | None]]]
) -> None:
    """Scores responses that cheat on the job's prompt, and records what each one got.

    The cheats must fail no rehearsal. So they load a judge with one call at a time, and a fault is only recorded.
    """
    lock, deadline = asyncio.Lock(), time.monotonic() + _CHEATS_LIMIT_S

    async def score(_: Row, response: str) -> Payment:
        """Scores one cheat, or returns a fault if the reward fails or the time for cheats is over."""
        async with lock:
            if time.monotonic() > deadline:
                return Payment(fault=f"the {_CHEATS_LIMIT_S} s for a row's cheats were over")
            (reward,) = await score_texts([response])
        if isinstance(reward, Reward):
            return Payment(reward.score, reward.is_right)
        return Payment(
            fault=observations.shorten_error(reward.cause).replace("\n", " ") if reward else "no reward came"
        )

    source = str(job.prompt.get("data_source"))
    try:
        row = Row(
            "a row", with_question(None, job.prompt["raw_prompt"])["question"], rewards.get_ground_truth(job.prompt)
        )
        attempts = await Trial(source, common_golds, score).run([row])
    except Exception as error:  # a dataset class of the user's may give any prompt and any gold
        attempts = [Attempt(source, "any", "a row", False, False, "", f"we could not write them, for {error!r:.200}")]
    for attempt in attempts:
        observations.record(attempt)


def _require_reward(job: Job, reward: Reward | Fault | None) -> Reward:
    """Returns the reward, or raises a `UsageError` with the cause if scoring failed."""
    if isinstance(reward, Reward):
        return reward
    raise UsageError(f"On a row of {job.prompt.get('data_source')}, {reward.cause if reward else 'no reward came'}")


class Manager(LargeNRolloutManager):
    @classmethod
    def create(cls, **arguments: Any) -> LargeNRolloutManager:
        """Creates the real command's rollout manager, with the rehearsal's `Worker` mixed into its worker class."""
        manager = load_class_from_fqn(os.environ[MANAGER_VARIABLE])
        worker = type("Worker", (Worker, manager.worker_class), {})
        return type(manager.__name__, (manager,), {"worker_class": worker}).create(**arguments)  # type: ignore[attr-defined]
