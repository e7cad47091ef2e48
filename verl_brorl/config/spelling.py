"""Refuses a misspelt method, recipe or key, with the nearest right one. Hydra would advise a plus, which hides it."""

import argparse
import dataclasses
import difflib
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.recipes import METHODS, RECIPES, chosen_names, flattened
from verl_brorl.errors import nearest

_OUR_GROUPS = {"method": METHODS, "recipe": RECIPES}
_GROUPS = (*_OUR_GROUPS, "model_engine")
_NEEDS_RECIPE = "needs a method or a recipe. Add +method=adaptive, or +recipe=plugin, which keeps your own method."
_SHORTEST_NEAR_MISS = 4  # shorter names, such as lr and lam, are one letter from many others


class SpellingCheck(SearchPathPlugin):
    """The check of `main_ppo`'s flags, as a search-path plugin, which Hydra calls before it composes a config.

    A callback would not do. Hydra calls ours only once a method or a recipe has composed, so it would ignore
    `+methods=brorl` and start a real run on `+brorl.rehearse=true` alone. Hydra gives a plugin no flags, so this
    reads the command line.
    """

    has_run = False

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Exits if a flag of `main_ppo` is misspelt. It runs once, and leaves the search path as it is."""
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
    """Returns a message for each misspelt flag. `folder` holds the config that `config_name` names.

    There are none for a command that does not use the plugin, or that Hydra refuses for another reason.
    """
    try:
        overrides = OverridesParser.create().parse_overrides(list(flags))
        if not any(_intended_group(each) or each.key_or_group.startswith("brorl.") for each in overrides):
            return []
        if mistakes := list(_group_mistakes(overrides, folder)):
            return mistakes
        groups = [each for each in overrides if each.key_or_group in _GROUPS or each.package is not None]
        with hydra.initialize_config_dir(str(folder), version_base=None):
            config = hydra.compose(config_name, [str(each.input_line) for each in groups], return_hydra_config=True)
    except HydraException:
        return []
    return list(_key_mistakes([each for each in overrides if each not in groups], config))


def _intended_group(override: Override) -> str | None:
    """Returns "method" or "recipe" if a flag chooses from that group, or would if its key were spelt right."""
    if override.key_or_group in _OUR_GROUPS:
        return override.key_or_group
    for group in difflib.get_close_matches(override.key_or_group.lower(), _OUR_GROUPS, cutoff=0.75):
        if any(name in _OUR_GROUPS[group] for name in chosen_names(override)):
            return group
    return None


def _group_mistakes(overrides: Sequence[Override], folder: Path) -> Iterator[str]:
    """Yields a message for each `+method` or `+recipe` flag with a misspelt key or an unknown name."""
    for override in overrides:
        if not (group := _intended_group(override)):
            continue
        known = [*_OUR_GROUPS[group], *(file.stem for file in folder.glob(f"{group}/*.yaml"))]
        if override.key_or_group != group:
            yield f"{override.input_line} chooses no {group}. Did you mean +{group}={override.get_value_string()}?"
        elif group == "method" and isinstance(override.value(), list):
            yield "+method takes one name. Give an overlay apart, as in +method=adaptive +recipe=megatron."
        else:
            for name in (name for name in chosen_names(override) if name not in known):
                meant = f"+recipe={name}" if name in RECIPES else nearest(name, known)
                yield f"There is no {group} {name}. Did you mean {meant}? We have {', '.join(known)}."


def _key_mistakes(overrides: Sequence[Override], config: DictConfig) -> Iterator[str]:
    """Yields a message for each flag whose key is not a setting, with the nearest one that is."""
    known = set(flattened(OmegaConf.to_container(config), with_nodes=True))
    of_config = frozenset(known)
    for override in overrides:
        key, adds = override.key_or_group, override.is_add() or override.is_force_add()
        parent, _, name = key.rpartition(".")
        if key.split(".")[0] == "brorl" and "brorl" not in known:
            yield f"{key} {_NEEDS_RECIPE}"
        elif adds and key not in known and (fields := _dataclass_fields(config, parent)) and name not in fields:
            yield _unknown_key_message(key, known | {f"{parent}.{field}" for field in fields})
        elif override.is_add() and (meant := _near_miss(key, of_config)):
            yield f"{key} is not a setting. Did you mean {meant}? If the key is your own, write it with two pluses."
        elif adds:
            known |= flattened({key: override.value()}, with_nodes=True).keys()
            known |= {key.rsplit(".", depth)[0] for depth in range(key.count(".") + 1)}
        elif not (key in known or override.is_delete() or "[" in key or name.isdecimal()):
            advice = "" if key.startswith("brorl.") else " A key of your own needs a plus."
            yield _unknown_key_message(key, known) + advice


def _near_miss(key: str, known: Collection[str]) -> str | None:
    """Returns the known key that is one typo from this new key: a letter added, missing, wrong or swapped."""
    parts = key.split(".")
    depth = next((count for count in range(1, len(parts) + 1) if ".".join(parts[:count]) not in known), 0)
    if not depth or (name := parts[depth - 1])[-1].isdigit():  # gamma2 is no slip for gamma
        return None
    for *parents, sibling in sorted(other.split(".") for other in known):
        if (
            parents == parts[: depth - 1]
            and len(sibling) >= _SHORTEST_NEAR_MISS
            and _one_letter_deletions(name) & _one_letter_deletions(sibling)
        ):
            return ".".join([*parents, sibling, *parts[depth:]])
    return None


def _one_letter_deletions(name: str) -> set[str]:
    """Returns the name without case and separators, both whole and with each letter left out."""
    name = name.lower().replace("_", "").replace("-", "")
    return {name[:index] + name[index + 1 :] for index in range(len(name) + 1)}


def _dataclass_fields(config: DictConfig, key: str) -> list[str]:
    """Returns the keys that a config node can take if verl turns it into a dataclass, and otherwise none."""
    target = OmegaConf.select(config, f"{key}._target_", throw_on_resolution_failure=False) if key else None
    if not str(target).startswith(("verl.workers.config.", "verl.trainer.config.")):
        return []
    if key in ("algorithm", "reward"):  # verl passes these on as they are, for estimators' and managers' own keys
        return []
    return [field.name for field in dataclasses.fields(get_class(str(target)))]


def _unknown_key_message(key: str, known: Collection[str]) -> str:
    return f"{key} is not a setting. Did you mean {nearest(key, known)}?"


Plugins.instance().register(SpellingCheck)
