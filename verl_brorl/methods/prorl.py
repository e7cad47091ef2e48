"""ProRL v2's dynamic sampling and length term.

Dynamic sampling decides which groups to keep and how many more to start, from verdicts alone. It takes groups in the
order of their start, since taking them as they finish would favour short responses. A wave is a set of groups that
start together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from verl_brorl.config.settings import LengthTermSettings

# A wave asks for this many standard deviations beyond the expected need. Groups that are not needed get cancelled,
# whereas another wave leaves the servers idle behind its longest response.
_MARGIN = 0.75
# How much of the earlier steps' evidence is carried into the next step.
_DECAY = 0.6
# A wave is at most this many batches, however few groups have been kept.
_LARGEST_WAVE = 4

Verdicts = Sequence[bool | None]  # for each group started: kept, dropped, or None while it runs


def groups_needed(verdicts: Verdicts, wanted: int) -> int | None:
    """Returns how many of the first groups it takes to hold `wanted` kept ones, or None if too few are kept yet.

    No later group can be chosen.
    """
    kept = 0
    for count, verdict in enumerate(verdicts, start=1):
        if verdict is True:
            kept += 1
        if kept == wanted:
            return count
    return None


@dataclass
class KeepRate:
    """The running share of groups that dynamic sampling keeps. Checkpoints store these fields by name."""

    kept: float = 0.0
    judged: float = 0.0

    def update(self, verdicts: Verdicts) -> None:
        """Adds a step's verdicts to the running counts, in which earlier steps decay."""
        self.kept = _DECAY * self.kept + verdicts.count(True)
        self.judged = _DECAY * self.judged + len(verdicts)

    def groups_to_start(self, verdicts: Verdicts, wanted: int) -> int:
        """Returns how many more groups to start now so that `wanted` are likely to be kept, or 0 to wait."""
        kept, running = verdicts.count(True), verdicts.count(None)
        # Only the unbroken run of finished groups is a fair sample: those that finish early are unlike the rest.
        fair = verdicts[: verdicts.index(None)] if running else verdicts
        evidence = self.judged + len(fair)
        share = (self.kept + fair.count(True) + 1) / (evidence + 1)
        missing = wanted - kept - running * share
        if missing <= math.sqrt(running * share * (1 - share)) or (running and evidence < 0.75 * wanted):
            return 0
        spread = math.sqrt((wanted - kept) * (1 - share))
        return min(math.ceil((missing + _MARGIN * spread) / share), _LARGEST_WAVE * wanted)


def length_term(settings: LengthTermSettings, length: int, limit: int, step: int) -> float:
    """Returns the cosine length bonus that is added to a reward, or 0 at a step where its cycle is off.

    It is weight (eta_min + (eta_max - eta_min)(1 + cos(pi t / T)) / 2), for a length t and a limit T. Steps count from
    1, and each cycle starts with its `steps_on`.
    """
    if (step - 1) % (settings.steps_on + settings.steps_off) >= settings.steps_on:
        return 0.0
    shortness = (1 + math.cos(math.pi * min(length, limit) / limit)) / 2
    return settings.weight * (settings.eta_min + (settings.eta_max - settings.eta_min) * shortness)
