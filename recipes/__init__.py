"""The recipes that `+recipe=NAME` selects."""
