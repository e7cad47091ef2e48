"""A platform, engine and rollout server that run verl's own trainer without a GPU. None of it knows the methods."""

__all__: list[str] = []  # used through +recipe=cpu
