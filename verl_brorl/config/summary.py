"""The few lines with which a launch says what the plugin will do."""

import copy
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.command import Command
from verl_brorl.config.derived import (
    OUR_REWARD,
    expert_loss_name,
    filter_metric,
    load_settings,
    obstacles_to_reference_reset,
    settings_needing_all_rows,
)
from verl_brorl.config.recipes import recipe_values
from verl_brorl.config.settings import Settings

_RESET = "brorl.reference_reset_every"
_WIDTH, _LABEL_WIDTH = 120, 17
_OLD_KEYS_NOTE = "Stock main_ppo ignores the old keys, so a control without the plugin needs these."


def launch_summary(config: DictConfig, command: Command) -> str:
    """Returns the text that a launch prints about its method, rollouts, rewards, saves and changed settings."""
    settings, actor = load_settings(config), config.actor_rollout_ref.actor
    label, name = ("method", command.method) if command.method else ("recipe", ", ".join(command.recipes))
    lines = {
        label: f"{name or 'from your config'}, in {settings.mode} mode, with the estimator "
        f"{config.algorithm.adv_estimator}",
        "rollouts": "; ".join(_describe_rollouts(config, settings)),
        "learning rate": f"{float(actor.optim.lr):.3g}",
        "experts": _describe_experts(config, settings),
        "rewards": "; ".join(_describe_rewards(config, settings)),
        "saves": _describe_saves(config, settings),
        "method set": "\n".join(_describe_method_overrides(config, command)),
    }
    if moved := " ".join(f"{key}={format_flag_value(value)}" for key, value in command.from_old_keys.items()):
        lines["old keys set"] = f"{wrapped(moved)}\n{_OLD_KEYS_NOTE}"
    lines |= _describe_recipe_effects(config, command)
    return "\n".join(["verl-brorl will run with", *(labelled(name, text) for name, text in lines.items() if text)])


def _describe_saves(config: DictConfig, settings: Settings) -> str:
    """Returns the summary's text on when checkpoints are saved."""
    trainer, minutes = config.trainer, settings.save_every_min
    if trainer.val_only:
        return ""
    times = [f"every {trainer.save_freq} steps"] if trainer.save_freq > 0 else []
    times += [f"every {minutes:g} minutes (keeping the latest)"] if minutes else []
    if not times:
        return "never, so the run's weights are lost when it ends"
    return f"{', '.join(times)}, on SIGTERM or SIGUSR1, and at the end"


def _describe_method_overrides(config: DictConfig, command: Command) -> Iterator[str]:
    """Yields a line for each of the user's values that the method has overridden."""
    for key, before in command.replaced.items():
        yield f"{key}={format_flag_value(OmegaConf.select(config, key))} (you had {format_flag_value(before)})"
    if command.method == "rl_plus":
        yield "The loss mis clips nothing. Every other setting is yours."
    elif command.method:
        yield "Every other setting is yours."


def _describe_recipe_effects(config: DictConfig, command: Command) -> dict[str, str]:
    """Returns, by label, the summary's lines on what the recipes added and which of their values flags replaced."""
    of_plugin, lines = recipe_values(["plugin"]), {}
    values = {
        key: value
        for key, value in recipe_values(command.our_recipes).items()
        if (key not in of_plugin or value != of_plugin[key]) and key != "brorl.method" and key not in command.replaced
    }
    if values.get(_RESET) and not config.brorl.reference_reset_every and _RESET not in command.given:
        lines["reference"] = next((f"never reset: {cause}" for cause, _ in obstacles_to_reference_reset(config)), "")
    added = [key for key in values if key not in command.given and key not in command.from_old_keys]
    return lines | {
        "you replaced": "\n".join(
            _describe_replaced_values(config, {key: values[key] for key in values if key in command.given})
        ),
        "recipe added": "\n".join(_describe_added_values(config, added, command)),
    }


def labelled(label: str, text: str) -> str:
    """Returns the text after its label, with further lines indented to the same column."""
    return f"  {label + ':':{_LABEL_WIDTH - 2}}" + text.replace("\n", "\n" + " " * _LABEL_WIDTH)


def wrapped(text: str, indent: str = "") -> str:
    """Wraps the text to the width that a label leaves. Keys and paths stay whole."""
    options: dict[str, Any] = {"subsequent_indent": indent, "break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, _WIDTH - _LABEL_WIDTH, **options)


def _describe_replaced_values(config: DictConfig, values: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each of these values of the recipe that a flag has changed.

    A value that the recipe derives is shown as it would follow from the user's other flags.
    """
    trial = copy.deepcopy(config)
    for key, value in values.items():
        users = OmegaConf.select(config, key)
        OmegaConf.update(trial, key, value, force_add=True)
        if (recipes := OmegaConf.select(trial, key)) != users:
            yield f"{key}={format_flag_value(users)} (the recipe has {format_flag_value(recipes)})"
        OmegaConf.update(trial, key, users, force_add=True)


def _describe_added_values(config: DictConfig, keys: list[str], command: Command) -> Iterator[str]:
    """Yields a line for each config node, with those of these keys that the recipe has changed and the run uses."""
    by_node = defaultdict(list)
    for key in keys:
        is_unused = key.startswith("trainer.v1.") and config.brorl.mode == "sync"
        is_unused |= key.startswith("brorl.expert.") and not (config.brorl.expert.key or config.brorl.expert.own)
        if not is_unused and (value := OmegaConf.select(config, key)) != OmegaConf.select(command.base_config, key):
            *node, name = key.split(".", 2 if key.startswith("actor_rollout_ref.") else 1)
            by_node[".".join(node)].append(f"{name}={format_flag_value(value)}")
    for prefix, values in by_node.items():
        yield wrapped(f"{prefix}: {' '.join(values)}", "  ")


def format_flag_value(value: Any) -> str:
    """Formats a value as it would be written in a Hydra flag."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _describe_rollouts(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields the summary's phrases on how prompts are chosen, sampled and trained on."""
    yield f"N = {config.actor_rollout_ref.rollout.n} for each of {config.data.train_batch_size} prompts a step"
    if settings.choice != "default":
        yield f"prompts are drawn by the choice {settings.choice}"
    elif kinds := [kind for kind in ("solved", "unsolved") if getattr(settings.revisit, kind) < 1]:
        yield f"prompts that stay {' or '.join(kinds)} are drawn less often"
    if settings.plan != "default":
        yield f"further rounds follow the plan {settings.plan}"
    if settings.grow.max_n:
        lacks = "no right answer and no expert" if settings.adds_traces_after_failure else "no right answer"
        yield f"a prompt with {lacks} comes back in the next step, up to {settings.grow.max_n} rollouts in all"
    if metric := filter_metric(config):
        yield f"a group whose {metric} is all the same is replaced"
    if settings.grow.train_rows:
        yield f"up to {settings.grow.train_rows} right and as many wrong ones are trained on"
    elif settings.grow.max_n and (needs := settings_needing_all_rows(config)):
        yield f"all are trained on, which {needs[0]} needs"
    if settings.train_fraction < 1:
        yield f"{settings.train_fraction:.0%} are trained on"
    if settings.share_prompts:
        yield "training computes a group's prompt once"


def _describe_experts(config: DictConfig, settings: Settings) -> str:
    """Returns the summary's text on where expert traces come from and how they are used."""
    expert = settings.expert
    if not expert.has_traces:
        return "none"
    own = "the prompt's own earlier success"
    if expert.use == "prefix":
        sources = [f"a trace in the column {expert.key}"] if expert.key else []
        if expert.own:
            sources.append(own)
        traces = " or else ".join(sources)
        return f"a group with no right answer gets N rollouts that continue the first part of {traces}"
    added = "added to a group with no right answer"
    where = added if expert.when == "unsolved" else "among each group's N"
    kinds = [f"{expert.per_prompt} from the column {expert.key}, {where}"] if expert.key else []
    if expert.own:
        kinds.append(f"{own}, {added}")
    return f"{', or else '.join(kinds)}, with the loss {expert_loss_name(config, settings)}"


def _describe_rewards(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields the summary's phrases on what scores the responses."""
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
        if settings.adapts and not function.path:
            yield f"a score of at least brorl.right_at={settings.right_at:g} counts as right"
    if settings.cut_off_is_wrong:
        yield "a response that is cut off is wrong"
    if settings.length_term.weight:
        yield f"a length term of weight {settings.length_term.weight:g} is added"
