"""Offers the methods and the recipes to Hydra, as the groups `method` and `recipe`, with their resolvers."""

import math
from collections.abc import Iterable, Mapping
from importlib import import_module, resources
from importlib.resources.abc import Traversable
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.derived import obstacles_to_reference_reset, reference_tokens_per_gpu, tokens_per_gpu


def _load_yaml_files(folder: Traversable) -> dict[str, DictConfig]:
    return {
        file.name.removesuffix(".yaml"): DictConfig(OmegaConf.create(file.read_text(encoding="utf-8")))
        for file in sorted(folder.iterdir(), key=str)
        if file.name.endswith(".yaml")
    }


# A generous guess at the largest validation set. The capacity is a cap; nothing is allocated for it.
_VALIDATION_PROMPTS = 100_000
OVERLAYS = ("cpu", "megatron")
RECIPES = _load_yaml_files(resources.files("verl_brorl.recipes"))
METHODS = _load_yaml_files(resources.files("verl_brorl.recipes") / "methods")
_METHOD_VALUES = "method_values"  # the group from which a recipe takes a method's values


def chosen_names(flag: Override) -> list[str]:
    """Returns the names that a flag chooses from a config group, as in `+recipe=[brorl,cpu]`."""
    value = flag.value()
    return [str(name) for name in (value if isinstance(value, list) else [value]) if name is not None]


def method_values(name: str) -> dict[str, Any]:
    """Returns the values that a method sets, by dotted key and unresolved."""
    return raw_values(METHODS[name])


def recipe_values(names: Iterable[str]) -> dict[str, Any]:
    """Returns the values that these recipes and all that they build on set, by dotted key and unresolved."""
    values: dict[str, Any] = {}
    for name in names:
        if name in RECIPES:
            own = raw_values(RECIPES[name])
            values |= recipe_values(map(str, own.pop("defaults", ()))) | own
        elif name.startswith(f"/{_METHOD_VALUES}/"):
            values |= method_values(name.rpartition("/")[2])
    return values


def raw_values(config: DictConfig) -> dict[str, Any]:
    """Returns a config's values by dotted key, with its interpolations unresolved."""
    return flattened(OmegaConf.to_container(config))


def flattened(node: Any, with_nodes: bool = False, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of a nested mapping by dotted key, and under `with_nodes` its inner mappings too."""
    values: dict[str, Any] = {}
    for name, value in node.items():
        if with_nodes or not isinstance(value, Mapping):
            values[f"{prefix}{name}"] = value
        if isinstance(value, Mapping):
            values |= flattened(value, with_nodes, f"{prefix}{name}.")
    return values


def trainer_name(mode: str, package: str = "training") -> str:
    """Returns the registered name of our trainer for this mode, and imports the module that registers it."""
    return import_module(f"verl_brorl.{package}.trainer").TRAINER_PREFIX + mode


def square_root_rate(base_rate: float, base_samples: int, prompts: int, n: int) -> float:
    """Returns the learning rate, scaled by the square root of a step's samples over `base_samples`."""
    return base_rate * math.sqrt(prompts * n / base_samples)


def mini_batch_prompts(prompts: int, mini_batches: int) -> int:
    """Returns the size that splits `prompts` into that many equal mini-batches, or else into the most below that."""
    return prompts // max(count for count in range(1, mini_batches + 1) if prompts % count == 0)


def queue_capacity(prompts: int, n: int, max_prompts_factor: int, validation_n: int, max_n: int | None = None) -> int:
    """Returns an upper bound on the rows that TransferQueue holds during a step and a validation."""
    return prompts * max(n, max_n or 0) * (max_prompts_factor + 1) + validation_n * _VALIDATION_PROMPTS


for _name, _resolver in {
    "trainer": trainer_name,
    "square_root_rate": square_root_rate,
    "mini_batch_prompts": mini_batch_prompts,
    "mini_batch_count": lambda prompts, size: max(1, prompts // size),
    "queue_capacity": queue_capacity,
    "with_own_reference": lambda value, *, _root_: None if any(obstacles_to_reference_reset(_root_)) else value,
    "per_gpu": lambda tokens, *, _root_: tokens_per_gpu(tokens, _root_.actor_rollout_ref.actor),
    "reference_tokens_per_gpu": lambda *, _root_: reference_tokens_per_gpu(_root_),
    "max": lambda *values: max(values),
    "add": lambda *terms: sum(terms),
    "multiply": lambda *factors: math.prod(factors),
}.items():
    OmegaConf.register_new_resolver(f"brorl.{_name}", _resolver, replace=True)  # type: ignore[arg-type]

for _name, _recipe in RECIPES.items():
    ConfigStore.instance().store(_name, _recipe, group="recipe", package="_global_")
for _name, _method in METHODS.items():
    ConfigStore.instance().store(_name, _method, group=_METHOD_VALUES, package="_global_")
    _with_plugin = {"defaults": ["/recipe/plugin", f"/{_METHOD_VALUES}/{_name}"]}
    ConfigStore.instance().store(_name, _with_plugin, group="method", package="_global_")
