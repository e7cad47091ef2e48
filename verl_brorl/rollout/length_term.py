"""ProRL v2's cosine length term."""

import math

from verl_brorl.settings import LengthTermSettings


def length_term(settings: LengthTermSettings, length: int, limit: int, step: int) -> float:
    """weight (eta_min + (eta_max - eta_min)(1 + cos(pi t / T)) / 2) while the cycle is on, else 0.

    Steps count from 1, and each cycle starts with its `steps_on`.
    """
    if (step - 1) % (settings.steps_on + settings.steps_off) >= settings.steps_on:
        return 0.0
    shortness = (1 + math.cos(math.pi * min(length, limit) / limit)) / 2
    return settings.weight * (settings.eta_min + (settings.eta_max - settings.eta_min) * shortness)
