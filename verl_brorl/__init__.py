"""BroRL and RL-PLUS for verl. Each package's `__all__` is what programs may import; the rest is internal."""

__all__ = ["analysis", "cli", "core", "methods", "rewards", "rollout", "run_log"]
