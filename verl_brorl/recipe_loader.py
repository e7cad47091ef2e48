"""Offers the recipes to Hydra as the group `recipe`, with the resolvers that their derived values use."""

import math
from importlib import import_module, resources

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

# A generous guess at the largest validation set. The capacity is a cap; nothing is allocated for it.
_VALIDATION_PROMPTS = 100_000


def trainer_name(mode: str) -> str:
    """The registered name of our trainer for this mode. Importing its module registers it."""
    import_module("verl_brorl.training.trainer")
    return f"brorl_{mode}"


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
    "add": lambda *terms: sum(terms),
    "multiply": lambda *factors: math.prod(factors),
}.items():
    OmegaConf.register_new_resolver(f"brorl.{_name}", _resolver, replace=True)  # type: ignore[arg-type]

for _file in resources.files("verl_brorl.recipes").iterdir():
    if _file.name.endswith(".yaml"):
        _recipe = OmegaConf.create(_file.read_text(encoding="utf-8"))
        ConfigStore.instance().store(_file.name.removesuffix(".yaml"), _recipe, group="recipe", package="_global_")
