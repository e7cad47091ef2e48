"""Applies a method over a command's own flags, and keeps a recipe from cancelling a choice of the user's.

Hydra merges the user's YAML, then a method or a recipe, and then the flags. That order cannot express either.
"""

import copy
from functools import cached_property
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.derived import (
    OUR_REWARD,
    VERLS_PLACEHOLDER_MODEL,
    load_settings,
    settings_needing_all_rows,
    uses_critic,
)
from verl_brorl.config.recipes import (
    METHODS,
    OVERLAYS,
    RECIPES,
    chosen_names,
    flattened,
    method_values,
    raw_values,
    recipe_values,
    square_root_rate,
)
from verl_brorl.config.refusals import MANAGER_KEY, OR_PLUGIN
from verl_brorl.errors import UsageError

_ESTIMATOR, _N, _RATE = "algorithm.adv_estimator", "actor_rollout_ref.rollout.n", "actor_rollout_ref.actor.optim.lr"
_MODE, _MODES = "trainer.v1.trainer_mode", ("sync", "colocate_async", "separate_async")
_REWARD_PATH = "reward.custom_reward_function.path"
_CAPACITY = "transfer_queue.backend.SimpleStorage.total_storage_size"
_OLD_REWARD_NODES = ("custom_reward_function", "reward_model", "sandbox_fusion")


class Command:
    """The flags and the config of one launch, as a Hydra callback sees them. The config still has the node `hydra`."""

    def __init__(self, config: DictConfig) -> None:
        self._config, job = config, config.hydra
        flags, choices = OverridesParser.create().parse_overrides(list(job.overrides.task)), job.runtime.choices
        self.given = set(flattened({flag.key_or_group: flag.value() for flag in flags}))  # the keys that flags set
        self.method: str | None = choices.get("method") if choices.get("method") in METHODS else None
        self._adds_method = any(flag.key_or_group == "method" and flag.is_add() for flag in flags)
        self.recipes = [name for flag in flags if flag.key_or_group == "recipe" for name in chosen_names(flag)]
        self.our_recipes = [name for name in self.recipes if name in RECIPES and name not in OVERLAYS]
        self._other_groups = [
            str(flag.input_line)
            for flag in flags
            if flag.get_key_element() in choices and flag.key_or_group not in ("method", "recipe")
        ] + [flag for flag in job.overrides.hydra if flag.lstrip("+").startswith("hydra.searchpath")]
        self.replaced: dict[str, Any] = {}  # the user's value of each key that the method has changed
        self.from_old_keys: dict[str, Any] = {}  # each setting that one of verl's old reward keys gave

    @property
    def name(self) -> str:
        """Returns the names of the recipes and the method, as the run log and the checkpoints record them."""
        names = [name for name in self.recipes if name not in OVERLAYS]
        return ",".join([*names, f"method={self.method}"] if self.method else names)

    @cached_property
    def base_config(self) -> DictConfig:
        """Returns the config of verl's defaults, the user's YAML and the overlays, without our recipes or any flag."""
        return self._compose([name for name in self.recipes if name not in self.our_recipes])

    def _compose(self, recipes: list[str]) -> DictConfig:
        """Composes the launch's config anew with these recipes, and without the method or any flag's value."""
        flags = [*self._other_groups, *([f"+recipe=[{','.join(recipes)}]"] if recipes else [])]
        if self.method and not self._adds_method:  # the user's YAML has one
            flags.append("~method")
        return hydra.compose(self._config.hydra.job.config_name, flags)

    def apply(self) -> None:
        """Applies the method, the user's own choices and verl's legacy reward keys to the config, in place."""
        config = self._config
        if "brorl.method" in self.given and config.brorl.method:
            raise UsageError(f"brorl.method only records the method. Write +method={config.brorl.method} instead.")
        if self.method:
            self._restore_values_before_method()
        self._keep_user_choices()
        self._migrate_legacy_reward_keys()
        if config.reward.reward_model.enable and self._reward_comes_from_recipe():
            self._set(_REWARD_PATH, None)  # verl would prefer it to the reward model
        if self.method:
            self._apply_method(self.method)
        if "brorl.n" in self.given and config.brorl.n != OmegaConf.select(config, _N):
            raise UsageError(f"brorl.n is the N of +method=brorl, and has no effect here. Set {_N} instead.")

    def _set(self, key: str, value: Any) -> None:
        OmegaConf.update(self._config, key, value, force_add=True)

    def _reward_comes_from_recipe(self) -> bool:
        """Returns whether this package's reward function is set only because a recipe sets it."""
        is_users = _REWARD_PATH in self.given | self.from_old_keys.keys()
        is_users |= bool(OmegaConf.select(self.base_config, _REWARD_PATH))
        return not is_users and OmegaConf.select(self._config, _REWARD_PATH) == OUR_REWARD

    def _restore_values_before_method(self) -> None:
        """Resets verl's keys to their values without the method. The `brorl:` keys get the method's values."""
        without_method = raw_values(self._compose(self.recipes) if self.our_recipes else self.base_config)
        from_method = method_values(str(self.method))
        brorl_defaults = {key: value for key, value in recipe_values(["plugin"]).items() if key.startswith("brorl.")}
        values = {key: without_method.get(key, value) for key, value in (brorl_defaults | from_method).items()}
        values |= {key: value for key, value in from_method.items() if key in brorl_defaults}
        for key in values.keys() - self.given:
            self._set(key, values[key])

    def _keep_user_choices(self) -> None:
        """Restores the trainer mode, rollout manager and reward function that the user's flags or YAML name."""
        config, base = self._config, raw_values(self.base_config)
        for key in {MANAGER_KEY, _REWARD_PATH} - self.given:
            if base.get(key):
                self._set(key, base[key])
        if _MODE in self.given or base[_MODE] != "sync":
            mode = raw_values(config.trainer.v1)["trainer_mode"] if _MODE in self.given else base[_MODE]
            self._set(_MODE, mode)
            if "brorl" not in mode and (mode := OmegaConf.select(config, _MODE)) in _MODES:
                if {_MODE, "brorl.mode"} <= self.given and config.brorl.mode != mode:
                    raise UsageError(f"{_MODE}={mode} and brorl.mode={config.brorl.mode} disagree. Remove one.")
                self._set(_MODE, recipe_values(["plugin"])[_MODE])
                if "brorl.mode" not in self.given:
                    self._set("brorl.mode", mode)

    def _migrate_legacy_reward_keys(self) -> None:
        """Copies the values of verl's old top-level reward keys to `reward.*`, and refuses a conflict.

        verl still composes those keys and has a function that moves them, but `main_ppo` never calls it.
        """
        config = self._config
        nodes = [config[name] for name in _OLD_REWARD_NODES if name in config]
        if all(value is None for node in nodes for value in raw_values(node).values()):
            return
        from verl.experimental.reward_loop import migrate_legacy_reward_impl
        from verl.experimental.reward_loop.reward_manager.registry import REWARD_MANAGER

        before = raw_values(config.reward)
        for name, value in raw_values(migrate_legacy_reward_impl(copy.deepcopy(config)).reward).items():
            if value is None or value == before.get(name):  # verl's function also copies the keys that are not set
                continue
            if (key := f"reward.{name}") in self.given:
                raise UsageError(
                    f"{key}={before[name]} disagrees with the {value} under one of verl's old top-level keys "
                    f"({', '.join(_OLD_REWARD_NODES)}). Remove one of the two."
                )
            self._set(key, value)
            self.from_old_keys[key] = value
        manager = self.from_old_keys.get("reward.reward_manager.name")
        if manager and config.reward.reward_manager.source == "register" and manager not in REWARD_MANAGER:
            raise UsageError(
                f"reward_model.reward_manager={manager} is an old key, which main_ppo ignores, and verl has no such "
                f"manager. Remove it, or choose one of {', '.join(REWARD_MANAGER)}."
            )

    def _apply_method(self, method: str) -> None:
        """Sets the method's values over the user's flags, and adjusts the settings that must follow them."""
        config, settings = self._config, load_settings(self._config)
        self._refuse_critic(method)
        values = {key: value for key, value in method_values(method).items() if not key.startswith("brorl.")}
        if settings.mode == "sync":  # only the async modes drop old groups
            values = {key: value for key, value in values.items() if not key.startswith("trainer.v1.")}
        actor, n = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout.n
        if method == "brorl":
            if settings.n < n:
                raise UsageError(f"brorl.n={settings.n} is below your own {_N}={n}. Raise it, {OR_PLUGIN}")
            values[_RATE] = square_root_rate(float(actor.optim.lr), n, 1, settings.n)
        if settings.weighs_rows and actor.loss_agg_mode == "seq-mean-token-sum-norm" and not actor.loss_scale_factor:
            # Without it verl divides by each micro-batch's longest response, which depends on the rows that are drawn.
            values["actor_rollout_ref.actor.loss_scale_factor"] = config.data.max_response_length
            values["critic.loss_scale_factor"] = config.critic.loss_scale_factor  # which would follow the actor's
        self._override(values)
        if settings_needing_all_rows(config) and "brorl.grow.train_rows" not in self.given:
            self._set("brorl.grow.train_rows", None)  # the draw only estimates the gradient of all rows
        if _CAPACITY in self.given and (capacity := OmegaConf.select(config, _CAPACITY)):
            # A cap, for which nothing is allocated. One that was meant for fewer rollouts would end the run.
            self._override({_CAPACITY: recipe_values(["plugin"])[_CAPACITY]})
            if capacity >= OmegaConf.select(config, _CAPACITY):
                self._set(_CAPACITY, self.replaced.pop(_CAPACITY, capacity))

    def _override(self, values: dict[str, Any]) -> None:
        """Sets these keys, and records the earlier value of each one that changes, for the launch summary."""
        before = {key: OmegaConf.select(self._config, key) for key in values}
        for key, value in values.items():
            self._set(key, value)
        self.replaced |= {key: value for key, value in before.items() if value != OmegaConf.select(self._config, key)}

    def _refuse_critic(self, method: str) -> None:
        """Raises if the user has chosen a critic, which the method's group baseline cannot work with."""
        config = self._config
        # gae is verl's default, so a command that names neither it nor a critic's model has not chosen it.
        names_critic = _ESTIMATOR in self.given or config.critic.model.path != VERLS_PLACEHOLDER_MODEL
        keeps_estimator = _ESTIMATOR not in method_values(method)
        if uses_critic(config) and (names_critic or config.critic.enable or keeps_estimator):
            cause = "critic.enable=true" if config.critic.enable else f"{_ESTIMATOR}=gae"
            raise UsageError(
                f"+method={method} learns by comparing a prompt's rollouts with each other, but {cause} takes its "
                f"baseline from a critic. Train without the critic, as with {_ESTIMATOR}=grpo, {OR_PLUGIN}"
            )
