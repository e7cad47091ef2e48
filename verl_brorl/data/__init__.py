"""Conversion of data sets to verl's format, and checks of the result. Only `tokens` imports verl or transformers."""

__all__: list[str] = []  # used through `verl-brorl prepare` and `check`
