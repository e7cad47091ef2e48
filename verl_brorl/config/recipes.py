"""Offers the recipes to Hydra as the group `recipe`, with the resolvers that their derived values use."""

import math
from collections.abc import Iterable, Mapping
from importlib import import_module, resources
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.derived import has_own_reference

# A generous guess at the largest validation set. The capacity is a cap; nothing is allocated for it.
_VALIDATION_PROMPTS = 100_000
OVERLAYS = ("cpu", "megatron")
RECIPES: dict[str, DictConfig] = {
    file.name.removesuffix(".yaml"): DictConfig(OmegaConf.create(file.read_text(encoding="utf-8")))
    for file in sorted(resources.files("verl_brorl.recipes").iterdir(), key=str)
    if file.name.endswith(".yaml")
}


def recipes_in(flag: Override) -> list[str]:
    value = flag.value()
    return [str(name) for name in (value if isinstance(value, list) else [value]) if name is not None]


def chosen_recipes(flags: Iterable[str]) -> list[str]:
    """Hydra records no choice for a list of recipes."""
    overrides = OverridesParser.create().parse_overrides(list(flags))
    return [name for flag in overrides if flag.key_or_group == "recipe" for name in recipes_in(flag)]


def recipe_values(names: Iterable[str]) -> dict[str, Any]:
    """What these recipes of ours and those that they build on set, by dotted key and unresolved."""
    values: dict[str, Any] = {}
    for name in names:
        if name in RECIPES:
            own = flattened(OmegaConf.to_container(RECIPES[name]))
            values |= recipe_values(map(str, own.pop("defaults", ()))) | own
    return values


def flattened(node: Any, with_nodes: bool = False, prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in node.items():
        if with_nodes or not isinstance(value, Mapping):
            values[f"{prefix}{name}"] = value
        if isinstance(value, Mapping):
            values |= flattened(value, with_nodes, f"{prefix}{name}.")
    return values


def trainer_name(mode: str, package: str = "training") -> str:
    """The registered name of our trainer for this mode. Importing its module registers it."""
    return import_module(f"verl_brorl.{package}.trainer").TRAINER_PREFIX + mode


def square_root_rate(base_rate: float, base_samples: int, prompts: int, n: int) -> float:
    return base_rate * math.sqrt(prompts * n / base_samples)


def mini_batch_prompts(prompts: int, mini_batches: int) -> int:
    """The size that cuts `prompts` into that many equal mini-batches, or else into the most below that."""
    return prompts // max(count for count in range(1, mini_batches + 1) if prompts % count == 0)


def queue_capacity(prompts: int, n: int, max_prompts_factor: int, validation_n: int, max_n: int | None = None) -> int:
    return prompts * max(n, max_n or 0) * (max_prompts_factor + 1) + validation_n * _VALIDATION_PROMPTS


for _name, _resolver in {
    "trainer": trainer_name,
    "square_root_rate": square_root_rate,
    "mini_batch_prompts": mini_batch_prompts,
    "mini_batch_count": lambda prompts, size: max(1, prompts // size),
    "queue_capacity": queue_capacity,
    "with_own_reference": lambda value, *, _root_: value if has_own_reference(_root_) else None,
    "max": lambda *values: max(values),
    "add": lambda *terms: sum(terms),
    "multiply": lambda *factors: math.prod(factors),
}.items():
    OmegaConf.register_new_resolver(f"brorl.{_name}", _resolver, replace=True)  # type: ignore[arg-type]

for _name, _recipe in RECIPES.items():
    ConfigStore.instance().store(_name, _recipe, group="recipe", package="_global_")
