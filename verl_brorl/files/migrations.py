"""Brings what earlier releases stored into today's form. No other module needs to know how it differed."""

from typing import Any


def checkpoint_state(stored: dict[str, Any]) -> dict[str, Any]:
    """With every field, empty where it was not recorded. A checkpoint of stock verl has recorded none."""
    state: dict[str, Any] = {"version": 1, "identity": {}, "reference_step": 0, "validation_due": False}
    state |= dict.fromkeys(("sampler", "n", "kl", "data_order", "step_figures")) | stored
    return state | {"sampler": state["sampler"] and {"plans": {}} | state["sampler"]}
