"""As a model's `external_lib`, this lets each row attend to the other rows of its prompt too."""

from verl_brorl.training.ranks import shared_attention

_build = shared_attention.Layout.__init__


def _with_joined_rows(self, segments, continuations, device):
    prompts = segments[: len(continuations)]
    others = sum(segments) - sum(prompts) - sum(continuations)
    _build(self, [*prompts, *continuations, *[others] * bool(others)], continuations, device)


shared_attention.Layout.__init__ = _with_joined_rows
