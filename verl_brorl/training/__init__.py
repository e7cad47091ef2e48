"""The trainer, the loss, the bounded driver stages, the reference reset and the metrics."""

__all__: list[str] = []  # used through +recipe=plugin and the names in verl's registries
