"""One evaluation, from its settings to its totals."""

import asyncio
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from verl_brorl.errors import UsageError
from verl_brorl.evaluation.journal import (
    Journal,
    Scoring,
    as_stored,
    check_resumed_settings,
    open_journal,
    scorer_digest,
)
from verl_brorl.evaluation.local_samplers import CpuSampler, VllmSampler
from verl_brorl.evaluation.models import Weights, locate
from verl_brorl.evaluation.problems import Problem, Problems
from verl_brorl.evaluation.results import Totals, write_results
from verl_brorl.evaluation.samples import Sample, SampleFailed, Sampler, Sampling
from verl_brorl.evaluation.scoring import TimedReward
from verl_brorl.evaluation.server_sampler import ServerSampler, describe_server
from verl_brorl.rewards.scoring import TIMEOUT_S
from verl_brorl.rewards.spec import is_right
from verl_brorl.text.chat_tokens import ChatTokens, ModelOptions
from verl_brorl.text.prompts import with_question
from verl_brorl.text.terminal import Tally

MAX_SAMPLES, MAX_SAMPLES_IN_ALL, MAX_CONCURRENCY = 65_536, 10**9, 8192
_CONCURRENCY = {"cpu": 32, "vllm": 2048, "server": 64}  # twice vLLM's largest batch, so that it never waits for work

# Then we ask whether anything works. One prompt's failures count once, since that prompt may be at fault.
_FAILED_PROMPTS_IN_A_ROW = 16
_CONTROLS = 4


@dataclass(frozen=True)
class Evaluation:
    model: ModelOptions
    data: list[str]
    out: Path
    samples: int
    sampling: Sampling
    engine: str  # cpu, vllm or server
    limit: int | None = None
    reward_kwargs: dict[str, Any] = field(default_factory=dict)
    reward_timeout: float = TIMEOUT_S
    base_model: str | None = None
    dtype: str | None = None
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    server: str | None = None
    same_model: bool = False
    retries: int = 5
    concurrency: int | None = None


def evaluate(job: Evaluation) -> tuple[Totals, Tally]:
    """Samples and scores what the output folder still lacks, and writes the results.

    It returns the totals, and why any samples failed.
    """
    problems = Problems(job.data, job.limit, job.reward_kwargs)
    concurrency = job.concurrency or _CONCURRENCY[job.engine]
    if job.samples > MAX_SAMPLES or job.samples * problems.count > MAX_SAMPLES_IN_ALL:
        raise UsageError(f"--samples may be at most {MAX_SAMPLES:,} a prompt, and {MAX_SAMPLES_IN_ALL:,} in all")
    if concurrency > MAX_CONCURRENCY:
        raise UsageError(f"--concurrency may be at most {MAX_CONCURRENCY:,}")
    folder = None if job.server else locate(job.model.name)
    if job.base_model and not folder:
        raise UsageError(f"--base-model is for a LoRA adapter, and {job.model.name} is none. Leave it out")
    weights = Weights.of(folder, job.base_model) if folder else None
    server, is_up = describe_server(job.server, job.model.name) if job.server else ({}, True)
    settings = _settings_to_store(job, problems, weights, server)

    def sampler() -> Sampler:
        if not is_up:  # what comes up later could be another model
            raise UsageError("the server does not answer. Start it or wait for it, and check --server")
        if job.server:
            return _make_server_sampler(job, server)
        return _make_local_sampler(job, weights, problems, concurrency)

    scoring = Scoring(
        scorer_digest(job.reward_kwargs, problems.extra_info_digest), job.reward_kwargs.get("right_at", 1)
    )
    on_resume = partial(check_resumed_settings, job.out, settings, job.same_model)
    with (
        open_journal(job.out, settings, (problems.count, job.samples), scoring, on_resume) as journal,
        closing(TimedReward(job.reward_kwargs, job.reward_timeout)) as reward,
    ):
        drawing = Drawing(journal, problems, job.sampling.seed, reward, one_model=not job.same_model)
        if is_up and journal.is_drawn and journal.served_by:
            drawing.require_same_model(asyncio.run(_probe_served_model(job, server)))
        try:
            asyncio.run(drawing.run(sampler, concurrency))
        except Outage:
            if journal.scored.any():
                write_results(job.out, journal, problems, settings)
            raise
        if not journal.scored.any():
            raise UsageError("every sample failed: " + "; ".join(reason for _, reason in drawing.failures))
        return write_results(job.out, journal, problems, settings), drawing.failures


def _settings_to_store(
    job: Evaluation, problems: Problems, weights: Weights | None, server: dict[str, Any]
) -> dict[str, Any]:
    """Returns every setting that could change a sample, in the form in which the folder stores it."""
    settings = weights.settings() if weights else {"model": job.model.name, "weights": None}
    settings |= {"server": server} if server else {}
    settings |= {"data": problems.digest, "samples": job.samples, **asdict(job.sampling)}
    tokenizer = replace(job.model, name=weights.tokenizer) if weights else job.model
    settings |= {"engine": job.engine, "dtype": job.dtype, "tokenizer": asdict(tokenizer)}
    return as_stored(settings | {"reward_kwargs": job.reward_kwargs, "engine_kwargs": job.engine_kwargs})


def _make_server_sampler(job: Evaluation, server: dict[str, Any]) -> Sampler:
    model, url = job.model, str(job.server)
    own_template = None if model.chat_template is None else ChatTokens(model)
    return ServerSampler(url, model.name, server, job.sampling, job.retries, model.template_kwargs, own_template)


async def _probe_served_model(job: Evaluation, server: dict[str, Any]) -> str | None:
    """Asks the server a short question, and returns the model that its reply names, or None if it fails.

    Where no sample is left to draw, only that shows who answers now.
    """
    sampler = _make_server_sampler(replace(job, sampling=replace(job.sampling, max_tokens=16), retries=0), server)
    try:
        return (await sampler.sample([{"role": "user", "content": "1+1"}], 0)).served_by
    except (SampleFailed, UsageError):  # scoring again needs no server
        return None
    finally:
        await sampler.close()


def _make_local_sampler(job: Evaluation, weights: Weights | None, problems: Problems, concurrency: int) -> Sampler:
    """Loads the model into vLLM or the CPU decoder, with a context that fits the longest prompt and a response."""
    model = job.model
    if weights:
        model = replace(model, name=str(weights.ensure_hf_model(job.out, model.trust_remote_code)))
    chat = ChatTokens(model)
    try:
        longest = max(len(chat.prompt_ids(problem.messages)) for problem in problems)
    except Exception as error:  # a template may raise anything
        raise UsageError(
            f"the chat template fails on a prompt: {error}. `verl-brorl check --model` shows which"
        ) from error
    # No more than is needed, since vLLM refuses a context that its cache cannot hold.
    context = longest + job.sampling.max_tokens
    context = min(context, chat.positions or context)
    if job.engine == "vllm":
        return VllmSampler(model, job.dtype, job.engine_kwargs, chat, job.sampling, context)
    return CpuSampler(model, job.dtype, concurrency, chat, job.sampling, context)


class Outage(UsageError):
    """The server, the engine or the reward fails on every prompt."""


class _ScoringFailed(SampleFailed):
    """The sample is kept, to be scored again."""


class Drawing:
    """Generates and scores the samples that a journal lacks, a bounded number at a time."""

    def __init__(self, journal: Journal, problems: Problems, seed: int, reward: TimedReward, one_model: bool) -> None:
        """With `one_model`, every reply of a server must name the same model."""
        self._journal, self._problems, self._seed, self._reward = journal, problems, seed, reward
        self._one_model = one_model
        self._sampler: Sampler | None = None
        self._failing: set[int] = set()
        self._control_lock = asyncio.Lock()
        self.failures = Tally()

    async def run(self, make_sampler: Callable[[], Sampler], concurrency: int) -> None:
        """Generates and scores all missing samples with `concurrency` workers, under a progress bar."""
        scored, wanted = self._journal.scored, self._unscored_samples()
        if scored.all():
            return
        self._sampler = None if self._journal.is_drawn else make_sampler()
        label, interval = "Sampling" if self._sampler else "Scoring again", 0.2 if sys.stderr.isatty() else 10
        with tqdm(desc=label, total=scored.size, initial=int(scored.sum()), mininterval=interval) as bar:

            async def work() -> None:
                for problem, number in wanted:
                    await self._generate_and_score(problem, number)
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

    def _unscored_samples(self) -> Iterator[tuple[Problem, int]]:
        """Yields the problem and the number of each sample that has no valid score in the journal."""
        for problem in self._problems:
            yield from ((problem, int(number)) for number in np.flatnonzero(~self._journal.scored[problem.number]))

    async def _generate_and_score(self, problem: Problem, number: int) -> None:
        """Generates one sample unless the journal has it, scores it and records it. A failure is counted."""
        entry: dict[str, Any] = {"data_source": problem.data_source, "index": problem.row_index}
        entry |= {"row": problem.number, "sample": number}
        kept = self._journal.sample(problem.number, number)
        try:
            sample = kept or await self._generate(problem, number)
            entry |= dict(sample)
            self._journal.add(entry | await self._score(problem, sample))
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
                    await self._raise_if_outage(error)

    async def _generate(self, problem: Problem, number: int) -> Sample:
        """Generates the problem's sample of this number, and checks that the same model has answered."""
        assert self._sampler
        # A seed of its own, so that a sample does not depend on where an earlier run was killed.
        seed = int.from_bytes(hashlib.sha256(f"{self._seed} {problem.number} {number}".encode()).digest()[:4]) >> 1
        sample = await self._sampler.sample(problem.messages, seed)
        self.require_same_model(sample.served_by)
        return sample

    def require_same_model(self, served_by: str | None) -> None:
        """Refuses a reply that names another model than the server's earlier replies did."""
        self._journal.served_by = before = self._journal.served_by or served_by
        if self._one_model and served_by and served_by != before:
            raise UsageError(
                f"the server's replies now come from {served_by[:80]}, but earlier ones came from {str(before)[:80]}. "
                "Choose another --out, or add --same-model if both are one model"
            )

    async def _score(self, problem: Problem, sample: Sample) -> dict[str, Any]:
        """Calls the reward on a sample, and returns the journal's fields for its score and its correctness."""
        response = "" if sample.still_thinking else sample.response
        extra_info = with_question(problem.extra_info, problem.messages)
        try:
            reward = await self._reward.score(problem.data_source, response, problem.gold, extra_info)
        except (Exception, SystemExit) as error:
            raise _ScoringFailed(self._reward.explain(error)) from error
        correct = is_right(reward["score"], reward["acc"]) and not sample.still_thinking
        faults = {name: bool(reward[name]) for name in ("verifier_timeout", "verifier_error")}
        verdict = {"score": reward["score"], "correct": correct, "grade": reward.get("grade")}
        return verdict | self._journal.scoring._asdict() | faults

    async def _raise_if_outage(self, failure: SampleFailed) -> None:
        """Tries a few other prompts after many failures, and raises `Outage` if they all fail too.

        They come from all over the data: those that have worked, or else others than the failed ones.
        """
        rows = np.flatnonzero(self._journal.scored.any(axis=1))
        rows = rows if len(rows) else np.setdiff1d(np.arange(self._problems.count), list(self._failing))
        chosen = {int(part[-1]) for part in np.array_split(rows, _CONTROLS) if len(part)}

        async def works(problem: Problem) -> bool:
            kept = self._journal.sample(problem.number, int(self._journal.scored[problem.number].argmax()))
            try:
                reusable = kept if isinstance(failure, _ScoringFailed) else None
                return bool(await self._score(problem, reusable or await self._generate(problem, 0)))
            except SampleFailed:
                return False

        if not any(await asyncio.gather(*(works(each) for each in self._problems if each.number in chosen))):
            raise Outage(
                f"{_FAILED_PROMPTS_IN_A_ROW} prompts in a row have failed, and so have others. The last error was: "
                f"{failure}\nWhat was done is kept. Run the same command again once that is fixed"
            )
        self._failing.clear()
