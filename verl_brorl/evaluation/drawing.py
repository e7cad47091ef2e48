"""Draws and scores the samples that a journal lacks, a bounded number at a time."""

import asyncio
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from verl_brorl.data.tally import Tally
from verl_brorl.errors import UsageError
from verl_brorl.evaluation.journal import Journal
from verl_brorl.evaluation.problems import Problem, Problems
from verl_brorl.evaluation.samples import Sample, SampleFailed, Sampler
from verl_brorl.rewards.spec import is_right
from verl_brorl.rewards.timed_reward import TimedReward

# Then we ask whether anything works. One prompt's failures count once, since that prompt may be at fault.
_FAILED_PROMPTS_IN_A_ROW = 16
_CONTROLS = 4


class Outage(UsageError):
    """The server, the engine or the reward fails on every prompt."""


class _ScoringFailed(SampleFailed):
    """The sample is kept, to be scored again."""


class Drawing:
    def __init__(self, journal: Journal, problems: Problems, seed: int, reward: TimedReward, one_model: bool) -> None:
        """With `one_model`, every reply of a server must name the same model."""
        self._journal, self._problems, self._seed, self._reward = journal, problems, seed, reward
        self._one_model = one_model
        self._sampler: Sampler | None = None
        self._failing: set[int] = set()
        self._control_lock = asyncio.Lock()
        self.failures = Tally()

    async def run(self, make_sampler: Callable[[], Sampler], concurrency: int) -> None:
        scored, wanted = self._journal.scored, self._wanted()
        if scored.all():
            return
        self._sampler = None if self._journal.is_drawn else make_sampler()
        label, interval = "Sampling" if self._sampler else "Scoring again", 0.2 if sys.stderr.isatty() else 10
        with tqdm(desc=label, total=scored.size, initial=int(scored.sum()), mininterval=interval) as bar:

            async def work() -> None:
                for problem, number in wanted:
                    await self._complete(problem, number)
                    bar.set_postfix(failed=self.failures.total, refresh=False)
                    bar.update()

            workers = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
                if self._sampler:
                    await self._sampler.close()

    def _wanted(self) -> Iterator[tuple[Problem, int]]:
        for problem in self._problems:
            yield from ((problem, int(number)) for number in np.flatnonzero(~self._journal.scored[problem.number]))

    async def _complete(self, problem: Problem, number: int) -> None:
        entry: dict[str, Any] = {"data_source": problem.data_source, "index": problem.row_index}
        entry |= {"row": problem.number, "sample": number}
        kept = self._journal.sample(problem.number, number)
        try:
            sample = kept or await self._draw(problem, number)
            entry |= dict(sample)
            self._journal.add(entry | await self._verdict(problem, sample))
            self._failing.clear()
        except SampleFailed as error:
            if isinstance(error, _ScoringFailed) and not kept:  # drawing anew would favour what the reward can read
                self._journal.add(entry)
            reason = str(error)
            known = reason in self.failures.counts or len(self.failures.counts) < 10
            self.failures.add(reason if known else "other errors", f"{problem.data_source} {problem.row_index}")
            self._failing.add(problem.number)
            async with self._control_lock:
                if len(self._failing) >= _FAILED_PROMPTS_IN_A_ROW:
                    await self._require_a_control_to_work(error)

    async def _draw(self, problem: Problem, number: int) -> Sample:
        assert self._sampler
        # A seed of its own, so that a sample does not depend on where an earlier run was killed.
        seed = int.from_bytes(hashlib.sha256(f"{self._seed} {problem.number} {number}".encode()).digest()[:4]) >> 1
        sample = await self._sampler.sample(problem.messages, seed)
        self.require_same_model(sample.served_by)
        return sample

    def require_same_model(self, served_by: str | None) -> None:
        self._journal.served_by = before = self._journal.served_by or served_by
        if self._one_model and served_by and served_by != before:
            raise UsageError(
                f"the server's replies now come from {served_by[:80]}, but earlier ones came from {str(before)[:80]}. "
                "Choose another --out, or add --same-model if both are one model"
            )

    async def _verdict(self, problem: Problem, sample: Sample) -> dict[str, Any]:
        response = "" if sample.still_thinking else sample.response
        try:
            future = self._reward.submit(problem.data_source, response, problem.gold, problem.extra_info)
            reward = await asyncio.wrap_future(future)
        except (Exception, SystemExit) as error:
            raise _ScoringFailed(self._reward.explain(error)) from error
        correct = is_right(reward["score"], reward["acc"]) and not sample.still_thinking
        faults = {name: bool(reward[name]) for name in ("verifier_timeout", "verifier_error")}
        return {"score": reward["score"], "correct": correct, "scorer": self._journal.scorer, **faults}

    async def _require_a_control_to_work(self, failure: SampleFailed) -> None:
        """Tries prompts from all over the data: those that have worked, or else others than the failed ones."""
        rows = np.flatnonzero(self._journal.scored.any(axis=1))
        rows = rows if len(rows) else np.setdiff1d(np.arange(self._problems.count), list(self._failing))
        chosen = {int(part[-1]) for part in np.array_split(rows, _CONTROLS) if len(part)}

        async def works(problem: Problem) -> bool:
            kept = self._journal.sample(problem.number, int(self._journal.scored[problem.number].argmax()))
            try:
                reusable = kept if isinstance(failure, _ScoringFailed) else None
                return bool(await self._verdict(problem, reusable or await self._draw(problem, 0)))
            except SampleFailed:
                return False

        if not any(await asyncio.gather(*(works(each) for each in self._problems if each.number in chosen))):
            raise Outage(
                f"{_FAILED_PROMPTS_IN_A_ROW} prompts in a row have failed, and so have others. The last error was: "
                f"{failure}\nWhat was done is kept. Run the same command again once that is mended"
            )
        self._failing.clear()
