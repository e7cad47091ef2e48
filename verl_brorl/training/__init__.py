"""The trainer, from sampled groups to gradients: the driver's work, the ranks' work, and checkpoints."""

__all__: list[str] = []  # used through +recipe=plugin and the names in verl's registries
