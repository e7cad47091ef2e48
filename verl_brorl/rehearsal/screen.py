"""The screen with which a rehearsal ends."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from omegaconf import DictConfig

from verl_brorl.config.derived import filter_metric
from verl_brorl.config.preflight import labelled, wrapped
from verl_brorl.printing import printable
from verl_brorl.rehearsal.estimate import CARD, GIB, Estimate
from verl_brorl.rehearsal.miniature import TOKENS, Miniature
from verl_brorl.rehearsal.observations import DataSet

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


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


def screen(real: DictConfig, miniature: Miniature, result: Result, needs: Estimate) -> str:
    ran = {
        "ran": _ran(real, result),
        "reward": " ".join(result.reward),
        "data": " ".join(_data(real, result)),
        "shrank": "; ".join(
            [
                "the model from {} parameters to a random twin of {}".format(*map(_count, result.parameters)),
                *miniature.shrunk(),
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
            *_lines(ran),
            "An estimate for the real command, on 80 GB cards. It is arithmetic, which no GPU has checked.",
            *_lines(_needs(real, needs, result.validation.rows)),
        ]
    )


def _lines(texts: dict[str, str]) -> Iterator[str]:
    return (labelled(label, wrapped(printable(text))) for label, text in texts.items())


def _ran(real: DictConfig, result: Result) -> str:
    validated = "a validation on rows of each source"
    if not result.steps:
        return f"{validated}, and no training, as trainer.val_only asks"
    experts = f", with {result.experts} experts" if result.experts else ""
    norms = " and ".join(f"{step.get('actor/grad_norm', 0):.2g}" for step in result.steps)
    return (
        f"{validated}, a step, a save, a resume and a second step, in {real.brorl.mode} mode with "
        f"{real.algorithm.adv_estimator} and the loss {real.actor_rollout_ref.actor.policy_loss.loss_mode}"
        f"{experts}. No rollout was lost, and the gradient's norm was {norms}"
    )


def _data(real: DictConfig, result: Result) -> Iterator[str]:
    data, training = real.data, result.training
    yield f"{training.rows:,} rows for training and {result.validation.rows:,} for validation."
    fate = "dropped" if data.filter_overlong_prompts else "cut at their start"
    for each in (training, result.validation):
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


def _needs(real: DictConfig, needs: Estimate, validation_rows: int) -> dict[str, str]:
    trainer, samples = real.trainer, real.actor_rollout_ref.rollout.val_kwargs.n
    parts = f"state {_gib(needs.state)}, activations {_gib(needs.activations)}, logits {_gib(needs.logits)}"
    kept = trainer.max_actor_ckpt_to_keep
    saved = f"trainer.max_actor_ckpt_to_keep keeps {kept or 'all'}"
    return {
        "GPU, training": f"{_gib(needs.training)} GiB: {parts} for {needs.tokens:,} tokens, and an allowance. "
        + _advice(needs.training <= CARD, _training_key(real, needs)),
        "GPU, rollouts": f"{_gib(needs.generation)} GiB, with a cache for {max(0, int(needs.cached_rollouts)):,} of "
        f"the longest rollouts a server. {_generation_advice(needs)}",
        "host memory": f"{_gib(needs.host)} GiB a node, of which {_gib(needs.stored_tokens)} are a step's tokens at "
        "their longest. If short, lower data.train_batch_size",
        "disk": f"{_gib(needs.checkpoint)} GiB a checkpoint. "
        + (saved if trainer.save_freq > 0 else "One is saved, at the end. Set trainer.save_freq to survive a crash"),
        "rollouts": f"{_rollouts(real, needs)}; {validation_rows * samples:,} a validation ({samples} for each prompt)",
    }


def _advice(fits: bool, cure: str) -> str:
    return f"If short, {cure}" if fits else f"THIS WILL NOT FIT: {cure}"


def _training_key(real: DictConfig, needs: Estimate) -> str:
    actor, row = real.actor_rollout_ref.actor, real.data.max_prompt_length + real.data.max_response_length
    if needs.state > needs.activations + needs.logits:
        more = f"{_ACTOR}.megatron.tensor_model_parallel_size" if actor.strategy == "megatron" else "trainer.nnodes"
        return f"raise {more}, or train a LoRA adapter"
    if needs.tokens <= row:
        return "lower data.max_response_length, or set actor_rollout_ref.model.use_fused_kernels=true"
    if actor.use_dynamic_bsz:
        return f"lower {_ACTOR}.ppo_max_token_len_per_gpu, down to {row}"
    return f"lower {_ACTOR}.ppo_micro_batch_size_per_gpu and each log_prob_micro_batch_size_per_gpu"


def _generation_advice(needs: Estimate) -> str:
    if needs.cached_rollouts < 1:
        return _advice(False, f"raise {_ROLLOUT}.tensor_model_parallel_size")
    return _advice(needs.generation <= CARD, f"lower {_ROLLOUT}.gpu_memory_utilization")


def _rollouts(real: DictConfig, needs: Estimate) -> str:
    if filter_metric(real):
        return (
            f"{needs.usual_rollouts:,} a step, and more for each group that is replaced, up to {needs.most_rollouts:,}"
        )
    if needs.most_rollouts > needs.rollouts:
        return f"about {needs.usual_rollouts:,} a step with growth, from {needs.rollouts:,} to {needs.most_rollouts:,}"
    return f"{needs.rollouts:,} a step"


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f}"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
