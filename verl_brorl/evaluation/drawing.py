"""Draws and scores the samples that a journal lacks, a bounded number at a time."""

import asyncio
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from verl_brorl.data.tally import Tally
from verl_brorl.errors import UsageError
from verl_brorl.evaluation.journal import Journal
from verl_brorl.evaluation.problems import Problem, Problems
from verl_brorl.evaluation.samples import SampleFailed, Sampler
from verl_brorl.rewards import compute_score
from verl_brorl.rewards.spec import is_right

# Then the server or the sandbox is down. One prompt's failures count once, since that prompt may be at fault.
_FAILED_PROMPTS_IN_A_ROW = 16


class Drawing:
    def __init__(
        self, journal: Journal, problems: Problems, samples: int, seed: int, reward_kwargs: Mapping[str, Any]
    ) -> None:
        self._journal, self._problems, self._seed, self._reward_kwargs = journal, problems, seed, reward_kwargs
        self._done = np.zeros((problems.count, samples), dtype=bool)
        for entry in journal:
            self._done[entry["row"], entry["sample"]] = True
        self._failing: set[int] = set()
        self.failures = Tally()

    async def run(self, make_sampler: Callable[[], Sampler], concurrency: int) -> None:
        if self._done.all():
            return
        sampler, wanted = make_sampler(), self._wanted()
        interval = 0.2 if sys.stderr.isatty() else 10
        with tqdm(desc="Sampling", total=self._done.size, initial=int(self._done.sum()), mininterval=interval) as bar:

            async def work() -> None:
                for problem, number in wanted:
                    await self._draw(sampler, problem, number)
                    bar.set_postfix(failed=self.failures.total, refresh=False)
                    bar.update()

            workers = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
                await sampler.close()

    def _wanted(self) -> Iterator[tuple[Problem, int]]:
        for problem in self._problems:
            yield from ((problem, int(number)) for number in np.flatnonzero(~self._done[problem.number]))

    async def _draw(self, sampler: Sampler, problem: Problem, number: int) -> None:
        # A seed of its own, so that a sample does not depend on where an earlier run was killed.
        seed = int.from_bytes(hashlib.sha256(f"{self._seed} {problem.number} {number}".encode()).digest()[:4]) >> 1
        try:
            sample = await sampler.sample(problem.messages, seed)
            reward = await asyncio.to_thread(self._score, problem, "" if sample.still_thinking else sample.response)
        except SampleFailed as error:
            reason = str(error) if len(self.failures.counts) < 10 else "other errors"
            self.failures.add(reason, f"{problem.data_source} {problem.row_index}")
            self._failing.add(problem.number)
            if len(self._failing) >= _FAILED_PROMPTS_IN_A_ROW:
                raise UsageError(
                    f"{len(self._failing)} prompts in a row have failed, the last with: {error}\n"
                    "What was done is kept. Run the same command again once that is mended"
                ) from None
            return
        self._failing.clear()
        entry = {
            "data_source": problem.data_source,
            "index": problem.row_index,
            "row": problem.number,
            "sample": number,
        }
        verdict = {
            "score": reward["score"],
            "correct": is_right(reward["score"], reward["acc"]) and not sample.still_thinking,
        }
        self._journal.add(entry | sample._asdict() | verdict)

    def _score(self, problem: Problem, response: str) -> dict[str, float]:
        try:
            row = problem.data_source, response, problem.gold, dict(problem.extra_info)
            return compute_score(*row, **self._reward_kwargs)
        except Exception as error:  # as in training, a user's scorer may raise anything
            raise SampleFailed(f"the reward failed: {error}"[:500]) from error
