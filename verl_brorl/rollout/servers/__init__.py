"""A rollout worker's way to the rollout servers."""
