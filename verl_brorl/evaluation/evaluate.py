"""One evaluation, from its settings to its totals."""

import asyncio
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from verl_brorl.data.chat_tokens import ChatTokens, ModelOptions
from verl_brorl.data.tally import Tally
from verl_brorl.errors import UsageError
from verl_brorl.evaluation import provenance
from verl_brorl.evaluation.drawing import Drawing, Outage
from verl_brorl.evaluation.journal import open_journal
from verl_brorl.evaluation.local_samplers import CpuSampler, VllmSampler
from verl_brorl.evaluation.models import Weights, locate
from verl_brorl.evaluation.problems import Problems
from verl_brorl.evaluation.samples import SampleFailed, Sampler, Sampling
from verl_brorl.evaluation.server_sampler import ServerSampler, describe_server
from verl_brorl.evaluation.writing import Totals, write_results
from verl_brorl.rewards.timed_reward import TIMEOUT_S, TimedReward

MAX_SAMPLES, MAX_SAMPLES_IN_ALL, MAX_CONCURRENCY = 65_536, 10**9, 8192
_CONCURRENCY = {"cpu": 32, "vllm": 512, "server": 64}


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
    """The totals, and why any samples failed."""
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
    settings = _settings(job, problems, weights, server)

    def sampler() -> Sampler:
        if not is_up:  # what comes up later could be another model
            raise UsageError("the server does not answer. Start it or wait for it, and check --server")
        return _server_sampler(job, server) if job.server else _local_sampler(job, weights, problems, concurrency)

    scorer = provenance.scorer_digest(job.reward_kwargs, problems.extra_info_digest)
    resumed = partial(provenance.resumed, job.out, settings, job.same_model)
    with (
        open_journal(job.out, settings, (problems.count, job.samples), scorer, resumed) as journal,
        closing(TimedReward(job.reward_kwargs, job.reward_timeout)) as reward,
    ):
        drawing = Drawing(journal, problems, job.sampling.seed, reward, one_model=not job.same_model)
        if is_up and journal.is_drawn and journal.served_by:
            drawing.require_same_model(asyncio.run(_served_by(job, server)))
        try:
            asyncio.run(drawing.run(sampler, concurrency))
        except Outage:
            if journal.scored.any():
                write_results(job.out, journal, problems, settings)
            raise
        if not journal.scored.any():
            raise UsageError("every sample failed: " + "; ".join(reason for _, reason in drawing.failures))
        return write_results(job.out, journal, problems, settings), drawing.failures


def _settings(job: Evaluation, problems: Problems, weights: Weights | None, server: dict[str, Any]) -> dict[str, Any]:
    """Whatever could change a sample."""
    settings = weights.settings() if weights else {"model": job.model.name, "weights": None}
    settings |= {"server": server} if server else {}
    settings |= {"data": problems.digest, "samples": job.samples, **asdict(job.sampling)}
    tokenizer = replace(job.model, name=weights.tokenizer) if weights else job.model
    settings |= {"engine": job.engine, "dtype": job.dtype, "tokenizer": asdict(tokenizer)}
    return provenance.as_stored(settings | {"reward_kwargs": job.reward_kwargs, "engine_kwargs": job.engine_kwargs})


def _server_sampler(job: Evaluation, server: dict[str, Any]) -> Sampler:
    model, url = job.model, str(job.server)
    own_template = None if model.chat_template is None else ChatTokens(model)
    return ServerSampler(url, model.name, server, job.sampling, job.retries, model.template_kwargs, own_template)


async def _served_by(job: Evaluation, server: dict[str, Any]) -> str | None:
    """Where no sample is left to draw, only a short question shows who answers now."""
    sampler = _server_sampler(replace(job, sampling=replace(job.sampling, max_tokens=16), retries=0), server)
    try:
        return (await sampler.sample([{"role": "user", "content": "1+1"}], 0)).served_by
    except (SampleFailed, UsageError):  # scoring again needs no server
        return None
    finally:
        await sampler.close()


def _local_sampler(job: Evaluation, weights: Weights | None, problems: Problems, concurrency: int) -> Sampler:
    model = replace(job.model, name=str(weights.whole(job.out, job.model.trust_remote_code))) if weights else job.model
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
