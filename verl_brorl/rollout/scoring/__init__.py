"""A rollout's way to the reward function, which runs in reward actors."""
