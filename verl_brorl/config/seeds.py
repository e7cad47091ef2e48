"""`brorl.seed`, which is mixed into each of verl's seeds, so that none that the command sets is ignored."""

import numpy as np
from omegaconf import DictConfig, OmegaConf


def _mix_with_run_seed(config: DictConfig, verl_seed: int | None) -> int:
    """Returns a new seed from `brorl.seed` and one of verl's seeds.

    verl adds each replica's number to a seed, so those of two runs must lie far apart.
    """
    return int(np.random.SeedSequence([config.brorl.seed, (verl_seed or 0) % 2**32]).generate_state(1)[0]) // 4


def apply_seed(config: DictConfig) -> None:
    """Mixes `brorl.seed` into the seeds of the rollouts and of the actor's and critic's data loaders.

    `data.seed` stays, since it also picks which prompts are validated.
    """
    if config.brorl.seed is not None:
        rollout = config.actor_rollout_ref.rollout
        rollout.seed = _mix_with_run_seed(config, rollout.seed)
        for model in (config.critic, config.actor_rollout_ref.actor):  # the critic's may refer to the actor's
            model.data_loader_seed = _mix_with_run_seed(config, model.data_loader_seed)


def data_seed(config: DictConfig) -> int | None:
    """Returns the seed of the data's order, and of the skipping of prompts."""
    verl_seed = config.data.get("seed")
    return verl_seed if OmegaConf.select(config, "brorl.seed") is None else _mix_with_run_seed(config, verl_seed)
