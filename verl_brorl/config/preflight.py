"""Before Ray starts, a launch refuses what cannot work, and says in a few lines what the plugin will do."""

import copy
import io
import os
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from ray.exceptions import RayTaskError
from verl.utils import device

from verl_brorl.config.derived import (
    OUR_REWARD,
    expert_loss_name,
    filter_metric,
    load_settings,
)
from verl_brorl.config.paths import path_problems, record_launch
from verl_brorl.config.recipes import OVERLAYS, chosen_recipes, flattened, recipe_values
from verl_brorl.config.refusals import check_launch, uses_our_manager
from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError

_RESET = "brorl.reference_reset_every"
_WIDTH, _LABEL_WIDTH = 120, 17
_NO_GPU = (
    "verl-brorl: This machine has no GPU, so the run will hang or fail unless Ray joins a cluster. To try the command "
    "in miniature, add brorl.rehearse=true. To train on the CPU, put VERL_PLATFORM=cpu before the command and add the "
    "overlay, as in +recipe=[adaptive,cpu]."
)


def launch_summary(config: DictConfig) -> str:
    """In a Hydra callback, which can compose the command's config again without the recipe."""
    if not HydraConfig.initialized():
        return summary_of(config, [], config)
    job = HydraConfig.get()
    engine = [f"model_engine={job.runtime.choices['model_engine']}"] if "model_engine" in job.runtime.choices else []
    return summary_of(config, list(job.overrides.task), hydra.compose(job.job.config_name, engine))


def summary_of(config: DictConfig, flags: Sequence[str], without_recipe: DictConfig) -> str:
    settings, actor = load_settings(config), config.actor_rollout_ref.actor
    overrides = OverridesParser.create().parse_overrides(list(flags))
    names = chosen_recipes(flags)
    given = set(flattened({flag.key_or_group: flag.value() for flag in overrides}))
    of_plugin, recipe = recipe_values(["plugin"]), ", ".join(names) or "from your config"
    values = recipe_values(name for name in names if name not in OVERLAYS)
    values = {key: value for key, value in values.items() if key not in of_plugin or value != of_plugin[key]}
    lines = {
        "recipe": f"{recipe}, in {settings.mode} mode, with the estimator {config.algorithm.adv_estimator}",
        "rollouts": "; ".join(_rollouts(config, settings)),
        "learning rate": f"{float(actor.optim.lr):.3g}",
        "experts": _experts(config, settings),
        "rewards": "; ".join(_rewards(config, settings)),
    }
    if values.get(_RESET) and not settings.reference_reset_every and _RESET not in given:
        lines["reference"] = "never reset, since there is none to reset under LoRA or without KL"
    lines["you replaced"] = "\n".join(_replaced(config, {key: values[key] for key in values if key in given}))
    lines["recipe added"] = "\n".join(_added(config, [key for key in values if key not in given], without_recipe))
    return "\n".join(["verl-brorl will run with", *(labelled(name, text) for name, text in lines.items() if text)])


def labelled(label: str, text: str) -> str:
    return f"  {label + ':':{_LABEL_WIDTH - 2}}" + text.replace("\n", "\n" + " " * _LABEL_WIDTH)


def wrapped(text: str, indent: str = "") -> str:
    """To the width that a label leaves. Keys and paths stay whole."""
    options: dict[str, Any] = {"subsequent_indent": indent, "break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, _WIDTH - _LABEL_WIDTH, **options)


def _replaced(config: DictConfig, values: dict[str, Any]) -> Iterator[str]:
    """A value that the recipe derives is shown as it would follow from the user's other flags."""
    trial = copy.deepcopy(config)
    for key, value in values.items():
        users = OmegaConf.select(config, key)
        OmegaConf.update(trial, key, value, force_add=True)
        if (recipes := OmegaConf.select(trial, key)) != users:
            yield f"{key}={shown(users)} (the recipe has {shown(recipes)})"
        OmegaConf.update(trial, key, users, force_add=True)


def _added(config: DictConfig, keys: list[str], without_recipe: DictConfig) -> Iterator[str]:
    by_node = defaultdict(list)
    for key in keys:
        is_unused = key.startswith("trainer.v1.") and config.brorl.mode == "sync"
        is_unused |= key.startswith("brorl.expert.") and not (config.brorl.expert.key or config.brorl.expert.own)
        if not is_unused and (value := OmegaConf.select(config, key)) != OmegaConf.select(without_recipe, key):
            *node, name = key.split(".", 2 if key.startswith("actor_rollout_ref.") else 1)
            by_node[".".join(node)].append(f"{name}={shown(value)}")
    for prefix, values in by_node.items():
        yield wrapped(f"{prefix}: {' '.join(values)}", "  ")


def shown(value: Any) -> str:
    """As a flag would give it."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _rollouts(config: DictConfig, settings: Settings) -> Iterator[str]:
    yield f"N = {config.actor_rollout_ref.rollout.n} for each of {config.data.train_batch_size} prompts a step"
    if settings.choice != "default":
        yield f"prompts are drawn by the choice {settings.choice}"
    elif kinds := [kind for kind in ("solved", "unsolved") if getattr(settings.revisit, kind) < 1]:
        yield f"prompts that stay {' or '.join(kinds)} are drawn less often"
    if settings.plan != "default":
        yield f"further rounds follow the plan {settings.plan}"
    if settings.grow.max_n:
        lacks = "no right answer and no expert" if settings.experts_wait else "no right answer"
        yield f"a group with {lacks} grows, to at most {settings.grow.max_n}"
    if metric := filter_metric(config):
        yield f"a group whose {metric} is all the same is replaced"
    if settings.grow.train_rows:
        yield f"up to {settings.grow.train_rows} right and as many wrong ones are trained on"
    if settings.train_fraction < 1:
        yield f"{settings.train_fraction:.0%} are trained on"


def _experts(config: DictConfig, settings: Settings) -> str:
    expert = settings.expert
    if not expert.has_traces:
        return "none"
    own = "the prompt's own earlier success"
    if expert.use == "prefix":
        traces = " or else ".join([f"a trace in the column {expert.key}"] * bool(expert.key) + [own] * expert.own)
        return f"a group with no right answer gets N rollouts that continue the first part of {traces}"
    added = "added to a group with no right answer"
    where = added if expert.when == "unsolved" else "among each group's N"
    kinds = [f"{expert.per_prompt} from the column {expert.key}, {where}"] * bool(expert.key)
    kinds += [f"{own}, {added}"] * expert.own
    return f"{', or else '.join(kinds)}, with the loss {expert_loss_name(config, settings)}"


def _rewards(config: DictConfig, settings: Settings) -> Iterator[str]:
    function, model = config.reward.custom_reward_function, config.reward.reward_model
    if function.path == OUR_REWARD:
        yield "the plugin's, for math, choices, code and puzzles"
        for pattern, scorer in ((function.get("reward_kwargs") or {}).get("scorers") or {}).items():
            yield f"{pattern} goes to {scorer}"
    elif function.path:
        yield f"{function.name} in {function.path}"
    elif not model.enable:
        yield "verl's own, chosen by data_source"
    if model.enable:
        yield f"the reward model {model.model_path}"
    if settings.cut_off_is_wrong:
        yield "a response that is cut off is wrong"
    if settings.length_term.weight:
        yield f"a length term of weight {settings.length_term.weight:g} is added"


class Preflight(Callback):
    """Hydra calls this before `main_ppo` does anything."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        record_launch(config)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            if not (rehearses := load_settings(config).rehearse):
                _check_platform(config)
            check_launch(config)
            if problems := list(path_problems(config)):
                raise UsageError("\n".join(problems))
        except UsageError as error:
            # Hydra turns a callback's exception into a warning, but lets it exit.
            sys.exit(f"verl-brorl: {error}")
        if uses_our_manager(config):
            print(launch_summary(config), flush=True)
        # Not a refusal, because the head node of a cluster need not have a GPU.
        if not (rehearses or os.getenv("VERL_PLATFORM") or device.is_cuda_available or device.is_npu_available):
            print(_NO_GPU, flush=True)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """A refusal that came after Ray had started needs no traceback either."""
        if job_return.status != JobStatus.FAILED or os.getenv("HYDRA_FULL_ERROR"):
            return
        if isinstance(error := error_of(job_return), UsageError):
            sys.exit(f"verl-brorl: {error}")


def error_of(failed: JobReturn) -> BaseException:
    """As it was first raised. Ray wraps an error once for each process that it passes."""
    try:
        with redirect_stderr(io.StringIO()):
            return failed.return_value  # which prints all flags, and raises
    except Exception as wrapped:
        error: BaseException = wrapped
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def _check_platform(config: DictConfig) -> None:
    """Without the overlay, verl would wait for ever for the CPUs of a cluster."""
    if os.getenv("VERL_PLATFORM", "").strip().lower() == "cpu" and config.trainer.device != "cpu":
        raise UsageError("VERL_PLATFORM=cpu needs the overlay, as in +recipe=[rl_plus,cpu]. With GPUs, unset it.")
