"""One rehearsal: the twin, two launches of the real `main_ppo` in a private Ray, and what they have shown."""

import copy
import io
import json
import math
import shlex
import shutil
import subprocess
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from transformers.utils import logging as transformers_logging
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from verl_brorl.cheats.trial import Attempt
from verl_brorl.config.derived import filter_metric, tokens_per_gpu
from verl_brorl.config.prompt_sharing import WORTH_SAYING, can_share_prompts, require_sharable_model
from verl_brorl.config.summary import labelled, wrapped
from verl_brorl.errors import UsageError
from verl_brorl.local_ray import MAIN_PPO, forked_python, private_ray
from verl_brorl.rehearsal import observations, rewards
from verl_brorl.rehearsal.estimate import (
    CARD,
    GIB,
    Estimate,
    ModelSizes,
    Range,
    estimate,
    expand_model_path,
    read_hf_config,
)
from verl_brorl.rehearsal.miniature import TOKENS, Miniature
from verl_brorl.rehearsal.observations import DataSet, ExpertPlaces, Failure, RewardTrial, shorten_error
from verl_brorl.rehearsal.twin import save_twin
from verl_brorl.rollout.group_metrics import CURES
from verl_brorl.text.chat_tokens import model_positions, rollout_context
from verl_brorl.text.terminal import printable

_LAUNCH_LIMIT_S = 1800
# No CUDA device has these numbers, so a machine's GPUs stay untouched. Ray needs one entry for each that it pretends.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1,-2"}

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def rehearse(real: DictConfig) -> str:
    """Runs the real config in miniature on the CPU, and returns a report with an estimate for the real run.

    The scratch folder is deleted, except for the log of a failure.
    """
    started = time.monotonic()
    transformers_logging.disable_progress_bar()
    has_critic = _check_as_verl_would(real)
    nodes = {"model": real.actor_rollout_ref.model} | ({"critic": real.critic.model} if has_critic else {})
    configs = {name: read_hf_config(node) for name, node in nodes.items()}
    require_sharable_model(real, configs["model"])
    positions = model_positions(configs["model"].to_dict())
    context = rollout_context(real.actor_rollout_ref.rollout, positions).tokens
    # In /tmp, because a socket's path must stay under 108 bytes.
    with tempfile.TemporaryDirectory(prefix="brorl-rehearsal-", dir="/tmp") as name:
        folder, twins = Path(name), []
        for part, node in nodes.items():
            tokenizer = expand_model_path(node.tokenizer_path or node.path)
            twins.append(save_twin(configs[part], tokenizer, folder / part, node.trust_remote_code))
        sizes = [ModelSizes.from_hf_config(configs[part], node.trust_remote_code) for part, node in nodes.items()]
        miniature = Miniature(real, folder)
        steps, verdicts = _run_miniature(real, miniature, folder)
        experts = _count_experts_used(real, folder)
        training, validation = observations.read(folder, DataSet)[:2]
    result = Result(
        time.monotonic() - started,
        (sizes[0].parameters, twins[0]),
        int(context) if context < math.inf else None,
        steps,
        experts,
        training,
        validation,
        verdicts,
        can_share_prompts(real, configs["model"]),
    )
    needs = estimate(real, *sizes, media_bytes=training.media_bytes, prompt_tokens=training.prompt_tokens)
    return format_report(real, miniature, result, needs)


def _check_as_verl_would(real: DictConfig) -> bool:
    """Raises on what verl would refuse in the real config and the miniature hides. Returns whether it has a critic."""
    node, row = real.actor_rollout_ref, real.data.max_prompt_length + real.data.max_response_length
    row = min(row, node.rollout.max_model_len or row)
    if OmegaConf.is_missing(node.rollout, "name"):
        raise UsageError("The command names no rollout server. Add actor_rollout_ref.rollout.name=vllm.")
    with warnings.catch_warnings(action="ignore"):
        has_critic = need_critic(real)
    try:
        omega_conf_to_dataclass(node.rollout)
        # Its check of LoRA's rank imports vLLM, which this machine need not have.
        checked = copy.deepcopy(real)
        checked.actor_rollout_ref.rollout.name = node.rollout.name if find_spec("vllm") else "cpu"
        with redirect_stdout(io.StringIO()):
            validate_config(checked, need_reference_policy(real), has_critic)
    except Exception as error:  # verl asserts, and Hydra wraps that
        raise UsageError(f"verl refuses the command: {error.__cause__ or error}") from error
    if node.actor.use_dynamic_bsz and node.actor.ppo_max_token_len_per_gpu < (least := tokens_per_gpu(row, node.actor)):
        raise UsageError(
            f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={node.actor.ppo_max_token_len_per_gpu} is below a row "
            f"of the greatest length, so the first long response would stop the run. Raise it to {least}."
        )
    if real.trainer.resume_mode == "resume_path" and not Path(str(real.trainer.resume_from_path), "actor").is_dir():
        raise UsageError(f"trainer.resume_from_path={real.trainer.resume_from_path} holds no actor. Name a checkpoint.")
    return has_critic


def _run_miniature(real: DictConfig, miniature: Miniature, folder: Path) -> tuple[list[Mapping[str, float]], list[str]]:
    """Trains one step, resumes for a second, and returns each step's metrics and the sentences on the reward."""
    env = miniature.environment | _NO_GPUS | {observations.FOLDER_VARIABLE: str(folder)}
    print("Rehearsing: a validation, a step and a save ...", flush=True)
    with forked_python(folder, env=env) as python:
        miniature.config.ray_kwargs.ray_init.runtime_env.py_executable = shlex.join(python)
        OmegaConf.save(miniature.config, folder / "miniature.yaml")
        first = _launch_until_step(python, folder, env, step=1)
        training = observations.read(folder, DataSet)[0]
        if training.rows < real.data.train_batch_size:
            raise UsageError(
                f"data.train_batch_size={real.data.train_batch_size} is more than the {training.rows} prompts in "
                "data.train_files. Lower it."
            )
        if real.data.filter_overlong_prompts and training.too_long == training.sampled:
            raise UsageError("Every prompt tried is over data.max_prompt_length, so none would be left. Raise it.")
        verdicts = ["Not shown, since a reward model needs a GPU."]
        if not real.reward.reward_model.enable:
            verdicts = rewards.judge_reward(observations.read(folder, RewardTrial))
            verdicts += rewards.judge_cheats(observations.read(folder, Attempt))
        if real.trainer.val_only:
            return [], verdicts
        print("Rehearsing: a resume and a second step ...", flush=True)
        second = _launch_until_step(python, folder, env, step=2)
    _require_gradient(real, [first, second])
    return [first, second], verdicts


def _count_experts_used(real: DictConfig, folder: Path) -> int:
    """Returns the number of expert traces that were used. Raises if some were tried and none could be."""
    places = sum((Counter(each.counts) for each in observations.read(folder, ExpertPlaces)), Counter())
    if places and not places["used"]:
        reasons = [f"{places[kind]} {kind}: {cure}" for kind, cure in CURES.items() if places[kind]]
        raise UsageError(f"No trace of the column {real.brorl.expert.key} could be used. {'; '.join(reasons)}.")
    return places["used"]


def _launch_until_step(python: list[str], folder: Path, env: dict[str, str], step: int) -> Mapping[str, float]:
    """Trains up to `step`, and returns its metrics. The first launch validates, and the second resumes."""
    log, metrics = folder / "verl.log", folder / f"metrics_{step}.jsonl"
    command = [*python, *MAIN_PPO[1:], "--config-path", str(folder), "--config-name", "miniature"]
    command += [f"trainer.total_training_steps={step}", f"trainer.val_before_train={step == 1}"]
    with private_ray(command, log, env | {"VERL_FILE_LOGGER_PATH": str(metrics)}, Path.cwd()) as process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_LAUNCH_LIMIT_S)
        status = process.returncode
    if status != 0:
        causes = [failure.cause for failure in observations.read(folder, Failure)]
        if status is None:
            causes.append(f"Nothing had ended after {_LAUNCH_LIMIT_S} s.")
        cause = shorten_error(causes[0] if causes else log.read_text(errors="replace")[-2000:])
        with tempfile.NamedTemporaryFile(prefix="brorl-rehearsal-", suffix=".log", delete=False) as kept:
            shutil.copyfile(log, kept.name)
        raise UsageError("\n".join([*map(printable, cause.splitlines()), f"verl's whole output is in {kept.name}"]))
    by_step = {record["step"]: record["data"] for record in map(json.loads, metrics.read_text().splitlines())}
    if step - 1 in by_step and step > 1:
        raise UsageError("The second launch started again, and did not resume from the checkpoint.")
    return by_step.get(step, {})


def _require_gradient(real: DictConfig, steps: list[Mapping[str, float]]) -> None:
    """Raises unless all gradient norms are finite and one is not 0. An async step may get only failed groups."""
    norms = [step.get("actor/grad_norm", 0) for step in steps]
    if not (any(norms) and all(map(math.isfinite, norms))):
        raise UsageError(
            f"Steps with right and wrong rollouts gave gradients of the norms {norms}. Check "
            f"algorithm.adv_estimator={real.algorithm.adv_estimator} and the loss."
        )


# The report with which a rehearsal ends.


@dataclass
class Result:
    seconds: float
    parameters: tuple[int, int]  # of the real model and of the twin
    context: int | None  # the real model's
    steps: list[Mapping[str, float]]  # each one's metrics
    experts: int  # that were used
    training: DataSet
    validation: DataSet
    reward: list[str]
    could_share_prompts: bool = False


def format_report(real: DictConfig, miniature: Miniature, result: Result, needs: Estimate) -> str:
    """Returns the text that a passed rehearsal prints: what ran, what was shrunk, and the estimate."""
    real_size, twin_size = map(_format_parameter_count, result.parameters)
    ran = {
        "ran": _describe_run(real, result),
        "reward": " ".join(result.reward),
        "data": " ".join(_describe_data(real, result)),
        "shrank": "; ".join(
            [
                f"the model from {real_size} parameters to a random twin of {twin_size}",
                *miniature.describe_shrinking(),
                f"responses and trained traces to {TOKENS} tokens",
            ]
        ),
        "replaced": "; ".join(
            [
                f"{real.actor_rollout_ref.actor.strategy} and {real.actor_rollout_ref.rollout.name} by the CPU back "
                "end, with one rank in float32",
                "your loggers and folders by a scratch folder",
                "some rollouts were declared right, so that there was an update",
                *miniature.replaced,
            ]
        ),
        "cannot show": "whether the model learns, calls a tool or can load your weights; GPU kernels, the real "
        "engines, several GPUs or nodes; speed",
    }
    return "\n".join(
        [
            f"The rehearsal passed, in {result.seconds:.0f} s.",
            *_format_lines(ran),
            "An estimate for the real command, on 80 GB cards. It is arithmetic, which no GPU has checked.",
            *_format_lines(_describe_estimate(real, needs, result.validation.rows)),
            *_format_lines(_describe_prompt_sharing(real, needs, result)),
        ]
    )


def _format_lines(texts: dict[str, str]) -> Iterator[str]:
    """Yields each text wrapped, after its label."""
    return (labelled(label, wrapped(printable(text))) for label, text in texts.items())


def _describe_run(real: DictConfig, result: Result) -> str:
    """Returns the report's text on what the rehearsal ran."""
    validated = "a validation on rows of each source"
    if not result.steps:
        return f"{validated}, and no training, as trainer.val_only asks"
    kind = "prefixes" if real.brorl.expert.use == "prefix" else "experts"
    experts = f", with {result.experts} {kind}" if result.experts else ""
    norms = " and ".join(f"{step.get('actor/grad_norm', 0):.2g}" for step in result.steps)
    return (
        f"{validated}, a step, a save, a resume and a second step, in {real.brorl.mode} mode with "
        f"{real.algorithm.adv_estimator} and the loss {real.actor_rollout_ref.actor.policy_loss.loss_mode}"
        f"{experts}. No rollout was lost, and the gradient's norm was {norms}"
    )


def _describe_data(real: DictConfig, result: Result) -> Iterator[str]:
    """Yields the report's sentences on the data's size, overlong prompts, expert traces and the context."""
    data, training = real.data, result.training
    yield f"{training.rows:,} rows for training and {result.validation.rows:,} for validation."
    for each in (training, result.validation):
        fate = "dropped" if data.filter_overlong_prompts else "lost" if each.media_bytes else "cut at their start"
        if each.too_long:
            yield (
                f"WARNING: {each.too_long} of {each.sampled} prompts tried of {each.key} are over "
                f"data.max_prompt_length={data.max_prompt_length}, and will be {fate}."
            )
    if real.brorl.expert.key:
        yield f"Of {training.sampled} rows tried, {training.with_trace} have a trace"
        yield f"and {training.fitting_traces} one that fits."
    if result.context and result.context < data.max_prompt_length + data.max_response_length:
        yield (
            f"WARNING: the context of {result.context:,} tokens is below data.max_prompt_length and "
            "data.max_response_length together, so it is what ends long responses."
        )


def _describe_estimate(real: DictConfig, needs: Estimate, validation_rows: int) -> dict[str, str]:
    """Returns, by label, the report's text on the real run's GPU memory, host memory, disk and rollouts."""
    trainer, samples = real.trainer, real.actor_rollout_ref.rollout.val_kwargs.n
    state, activations, logits = map(_format_gib, (needs.state, needs.activations, needs.logits))
    kept = trainer.max_actor_ckpt_to_keep
    saved = [f"trainer.max_actor_ckpt_to_keep keeps {kept or 'all'}"] if trainer.save_freq > 0 else []
    saved += ["The clock keeps one, and needs room for the next"] if real.brorl.save_every_min else []
    return {
        "GPU, training": f"{_format_gib_range(needs.training)}. The high end is state {state}, activations "
        f"{activations}, logits {logits} for {needs.tokens:,} tokens, and an allowance. "
        f"{_fit_advice(needs.training, _training_memory_cure(real, needs))}",
        "GPU, rollouts": f"{_format_gib_range(needs.generation)}, with a cache for "
        f"{max(0, int(needs.cached_rollouts)):,} of the longest rollouts a server. {_generation_memory_advice(needs)}",
        "host memory": f"{_format_gib(needs.host)} GiB a node, of which {_format_gib(needs.stored_tokens)} are a "
        "step's rows at their longest. If short, lower data.train_batch_size",
        "disk": f"{_format_gib(needs.checkpoint)} GiB a checkpoint. {'. '.join(saved) or 'None is saved'}",
        "rollouts": f"{_describe_rollout_counts(real, needs)}; {validation_rows * samples:,} a validation "
        f"({samples} for each prompt)",
    }


def _describe_prompt_sharing(real: DictConfig, needs: Estimate, result: Result) -> dict[str, str]:
    """Returns the report's line on what `brorl.share_prompts` saves, if it is on or would be worth turning on."""
    if not (real.brorl.share_prompts or (result.could_share_prompts and needs.spared_by_sharing > WORTH_SAYING)):
        return {}
    spares = "spares" if real.brorl.share_prompts else "would spare"
    return {
        "prompts": f"{result.training.prompt_tokens:,} tokens on average. brorl.share_prompts=true {spares} about "
        f"{needs.spared_by_sharing:.0%} of the update's tokens at the longest responses, and more at shorter ones"
    }


def _format_gib_range(size: Range) -> str:
    return f"{size.low / GIB:,.0f} to {size.high / GIB:,.0f} GiB"


def _fit_advice(size: Range, cure: str) -> str:
    """Returns a sentence on whether this much memory fits an 80 GB card, which ends with the cure."""
    if size.low > CARD:
        return f"THIS WILL NOT FIT: {cure}"
    return f"If short, {cure}" if size.high <= CARD else f"It may or may not fit. If short, {cure}"


def _training_memory_cure(real: DictConfig, needs: Estimate) -> str:
    """Returns advice on the setting to change so that training needs less GPU memory."""
    actor, row = real.actor_rollout_ref.actor, real.data.max_prompt_length + real.data.max_response_length
    if needs.state > needs.activations + needs.logits:
        more = f"{_ACTOR}.megatron.tensor_model_parallel_size" if actor.strategy == "megatron" else "trainer.nnodes"
        return f"raise {more}, or train a LoRA adapter"
    if needs.tokens <= (least := tokens_per_gpu(row, actor)):
        return "lower data.max_response_length, or set actor_rollout_ref.model.use_fused_kernels=true"
    if actor.use_dynamic_bsz:
        return f"lower {_ACTOR}.ppo_max_token_len_per_gpu, down to {least}"
    return f"lower {_ACTOR}.ppo_micro_batch_size_per_gpu and each log_prob_micro_batch_size_per_gpu"


def _generation_memory_advice(needs: Estimate) -> str:
    """Returns a sentence on whether the rollout server fits its GPUs, and what to change if not."""
    wider = f"raise {_ROLLOUT}.tensor_model_parallel_size"
    if needs.generation.low > CARD:
        return _fit_advice(needs.generation, f"{wider}, or offload the actor's weights and optimiser")
    if needs.cached_rollouts < 1:  # quantisation, a sliding window or a shorter context may still let it start
        return f"The server may not start. If not, {wider} or gpu_memory_utilization"
    return _fit_advice(needs.generation, f"lower {_ROLLOUT}.gpu_memory_utilization")


def _describe_rollout_counts(real: DictConfig, needs: Estimate) -> str:
    """Returns the report's text on how many rollouts a step of the real run generates."""
    if filter_metric(real):
        return (
            f"{needs.usual_rollouts:,} a step, and more for each group that is replaced, up to {needs.most_rollouts:,}"
        )
    if real.brorl.expert.use == "prefix":
        return f"from {needs.rollouts:,} to {needs.most_rollouts:,} a step, as more of the groups fail"
    if needs.most_rollouts > needs.rollouts:
        return f"{needs.rollouts:,} a step, and up to {needs.most_rollouts:,} with growth"
    return f"{needs.rollouts:,} a step"


def _format_gib(size: float) -> str:
    return f"{size / GIB:,.1f}"


def _format_parameter_count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
