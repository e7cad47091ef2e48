"""Offers the recipes to Hydra as the group `recipe`, with their resolvers, and refuses a misspelt recipe or key."""

import argparse
import dataclasses
import difflib
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib import import_module, resources
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.derived import has_own_reference
from verl_brorl.errors import nearest

# A generous guess at the largest validation set. The capacity is a cap; nothing is allocated for it.
_VALIDATION_PROMPTS = 100_000
OVERLAYS = ("cpu", "megatron")
RECIPES: dict[str, DictConfig] = {
    file.name.removesuffix(".yaml"): DictConfig(OmegaConf.create(file.read_text(encoding="utf-8")))
    for file in sorted(resources.files("verl_brorl.recipes").iterdir(), key=str)
    if file.name.endswith(".yaml")
}

_GROUPS = ("recipe", "model_engine")
_NEEDS_RECIPE = "needs a recipe. Add +recipe=plugin, which keeps your own settings, or another such as adaptive."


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
    """The size that splits `prompts` into that many equal mini-batches, or else into the most below that."""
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


# Refuses a misspelt recipe or key, with the nearest right one. Hydra would advise a plus, which hides the mistake.


class SpellingCheck(SearchPathPlugin):
    """Hydra calls its search-path plugins before it composes a config, and its callbacks only if that succeeds."""

    has_run = False

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if SpellingCheck.has_run or Path(sys.argv[0]).name != "main_ppo.py":
            return
        SpellingCheck.has_run = True
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config-name", "-cn", default="ppo_trainer")
        parser.add_argument("--config-path", "-cp")
        options, flags = parser.parse_known_args()
        # Under Hydra's other options, such as --config-dir, a name may come from a place that is not searched here.
        if not any(flag.startswith(("-", "hydra.searchpath")) for flag in flags):
            folder = Path(sys.argv[0]).absolute().parent / (options.config_path or "config")
            if mistakes := misspellings(flags, folder, options.config_name):
                sys.exit("verl-brorl: " + "\n".join(mistakes))


def misspellings(flags: Sequence[str], folder: Path, config_name: str) -> list[str]:
    """Nothing for a command that does not use the plugin, or that Hydra refuses for another reason."""
    try:
        overrides = OverridesParser.create().parse_overrides(list(flags))
        if not any(
            _names_a_recipe(each) or each.key_or_group.split(".")[0] in ("recipe", "brorl") for each in overrides
        ):
            return []
        if mistakes := list(_recipe_flags(overrides, folder)):
            return mistakes
        groups = [each for each in overrides if each.key_or_group in _GROUPS or each.package is not None]
        with hydra.initialize_config_dir(str(folder), version_base=None):
            config = hydra.compose(config_name, [str(each.input_line) for each in groups], return_hydra_config=True)
    except HydraException:
        return []
    return list(_keys([each for each in overrides if each not in groups], config))


def _names_a_recipe(override: Override) -> bool:
    is_like_the_group = difflib.get_close_matches(override.key_or_group.lower(), ["recipe"], cutoff=0.75)
    return bool(is_like_the_group) and any(name in RECIPES for name in recipes_in(override))


def _recipe_flags(overrides: Sequence[Override], folder: Path) -> Iterator[str]:
    known = [*RECIPES, *(file.stem for file in folder.glob("recipe/*.yaml"))]
    for override in overrides:
        if override.key_or_group == "recipe":
            for name in recipes_in(override):
                if name not in known:
                    yield f"There is no recipe {name}. Did you mean {nearest(name, known)}? We have {', '.join(known)}."
        elif _names_a_recipe(override):
            yield f"{override.input_line} chooses no recipe. Did you mean +recipe={override.get_value_string()}?"


def _keys(overrides: Sequence[Override], config: DictConfig) -> Iterator[str]:
    known = set(flattened(OmegaConf.to_container(config), with_nodes=True))
    for override in overrides:
        key, adds = override.key_or_group, override.is_add() or override.is_force_add()
        parent, _, name = key.rpartition(".")
        if key.split(".")[0] == "brorl" and "brorl" not in known:
            yield f"{key} {_NEEDS_RECIPE}"
        elif adds and key not in known and (fields := _fields_of(config, parent)) and name not in fields:
            yield _unknown(key, known | {f"{parent}.{field}" for field in fields})
        elif adds:
            known |= flattened({key: override.value()}, with_nodes=True).keys()
            known |= {key.rsplit(".", depth)[0] for depth in range(key.count(".") + 1)}
        elif not (key in known or override.is_delete() or "[" in key or name.isdecimal()):
            yield _unknown(key, known) + " A key of your own needs a plus." * (not key.startswith("brorl."))


def _fields_of(config: DictConfig, key: str) -> list[str]:
    """The keys that one of verl's nodes can take, if verl turns it into a dataclass. Other nodes take any."""
    target = OmegaConf.select(config, f"{key}._target_", throw_on_resolution_failure=False) if key else None
    if not str(target).startswith(("verl.workers.config.", "verl.trainer.config.")):
        return []
    # verl passes the node `algorithm` on as it is, and estimators read their own keys from it.
    return [] if key == "algorithm" else [field.name for field in dataclasses.fields(get_class(str(target)))]


def _unknown(key: str, known: Collection[str]) -> str:
    return f"{key} is not a setting. Did you mean {nearest(key, known)}?"


Plugins.instance().register(SpellingCheck)
