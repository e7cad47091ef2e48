"""One evaluation, from its settings to its totals."""

import asyncio
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from verl_brorl.data.chat_tokens import ChatTokens, ModelOptions
from verl_brorl.data.tally import Tally
from verl_brorl.errors import UsageError
from verl_brorl.evaluation import models
from verl_brorl.evaluation.drawing import Drawing
from verl_brorl.evaluation.journal import open_journal
from verl_brorl.evaluation.local_samplers import CpuSampler, VllmSampler
from verl_brorl.evaluation.problems import Problems
from verl_brorl.evaluation.samples import Sampler, Sampling
from verl_brorl.evaluation.writing import Totals, write_results

MAX_SAMPLES, MAX_SAMPLES_IN_ALL, MAX_CONCURRENCY = 65_536, 10**9, 8192
_WHERE_CODE_RUNS = ("sandbox_fusion", "unconfined_code")
_CONCURRENCY = {"cpu": 32, "vllm": 512, "server": 64}
# vLLM's options that only spread the work, so that a run which was out of memory can resume with others.
_SPREADING = re.compile(r"\w+_parallel_size|gpu_memory_utilization|max_num_seqs|max_num_batched_tokens|enforce_eager")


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
    dtype: str | None = None
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    server: str | None = None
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
    folder = None if job.server else models.locate(job.model.name)
    # Whatever could change a sample or its verdict. Addresses and keys are not among them.
    settings: dict[str, Any] = {"model": str(folder or job.model.name), "weights": folder and models.identity(folder)}
    settings |= {"data": problems.digest, "samples": job.samples, **asdict(job.sampling)}
    tokenizer = replace(job.model, name=str(models.tokenizer_folder(folder))) if folder else job.model
    settings |= {"engine": job.engine, "dtype": job.dtype, "tokenizer": asdict(tokenizer)}
    settings["reward_kwargs"] = {
        name: value for name, value in job.reward_kwargs.items() if name not in _WHERE_CODE_RUNS
    }
    settings["engine_kwargs"] = {
        key: value for key, value in job.engine_kwargs.items() if not _SPREADING.fullmatch(key)
    }
    with open_journal(job.out, settings) as journal:
        drawing = Drawing(journal, problems, job.samples, job.sampling.seed, job.reward_kwargs)
        asyncio.run(drawing.run(lambda: _sampler(job, folder, problems, concurrency), concurrency))
        if next(iter(journal), None) is None:
            raise UsageError("every sample failed: " + "; ".join(reason for _, reason in drawing.failures))
        return write_results(job.out, journal, problems, settings), drawing.failures


def _sampler(job: Evaluation, folder: Path | None, problems: Problems, concurrency: int) -> Sampler:
    model = job.model
    if job.server:
        from verl_brorl.evaluation.server_sampler import ServerSampler

        own_template = None if model.chat_template is None else ChatTokens(model)
        return ServerSampler(job.server, model.name, job.sampling, job.retries, model.template_kwargs, own_template)
    if folder:
        model = replace(model, name=str(models.exported(folder, job.out, model.trust_remote_code)))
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
