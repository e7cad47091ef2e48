"""The one kind of error that a user, rather than a maintainer, has to act on."""


class UsageError(ValueError):
    """A setting or an input that cannot work. The message names the cause and the cure."""
