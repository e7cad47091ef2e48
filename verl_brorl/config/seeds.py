"""`brorl.seed`, which is mixed into each of verl's seeds, so that none that the command sets is ignored."""

import numpy as np
from omegaconf import DictConfig, OmegaConf


def _mixed(config: DictConfig, own: int | None) -> int:
    """verl adds each replica's number to a seed, so those of two runs must lie far apart."""
    return int(np.random.SeedSequence([config.brorl.seed, (own or 0) % 2**32]).generate_state(1)[0]) // 4


def apply_seed(config: DictConfig) -> None:
    """Seeds the sampling and the draw of rows. `data.seed` stays, since it also picks which prompts are validated."""
    if config.brorl.seed is not None:
        rollout = config.actor_rollout_ref.rollout
        rollout.seed = _mixed(config, rollout.seed)
        for model in (config.critic, config.actor_rollout_ref.actor):  # the critic's may refer to the actor's
            model.data_loader_seed = _mixed(config, model.data_loader_seed)


def data_seed(config: DictConfig) -> int | None:
    """Returns the seed of the data's order, and of the skipping of prompts."""
    own = config.data.get("seed")
    return own if OmegaConf.select(config, "brorl.seed") is None else _mixed(config, own)
