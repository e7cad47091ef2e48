"""The measures of what a step has cost."""

from collections.abc import Callable
from dataclasses import dataclass

from verl_brorl.run_log import Step

# A token's arithmetic, where generating it is 1. A backward pass takes twice that of a forward pass.
PASS_WEIGHTS = {"old_log_probs": 1, "reference": 1, "update": 3, "values": 1, "critic_update": 3}


@dataclass(frozen=True)
class Cost:
    label: str
    of: Callable[[Step], float]
    text: Callable[[float], str]
    meaning: str
    caveat: str = ""  # where it stands in for compute


def _step_compute(step: Step) -> float:
    """Returns a step's generated tokens, plus the tokens of each training pass times that pass's weight."""
    passes = (step.trained_tokens or {}).items()
    return step.generated_tokens + sum(PASS_WEIGHTS.get(name, 0) * tokens for name, tokens in passes)


def _format_duration(seconds: float) -> str:
    """Formats seconds as H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


COMPUTE = Cost(
    "compute",
    _step_compute,
    "{:,.0f}".format,
    "Compute is generated tokens, plus 1 for each token of a forward pass of training (old log-probabilities, "
    "reference, values) and 3 for each token of an update. It takes the models to be of one size.",
)
GENERATED = Cost(
    "generated tokens",
    lambda step: step.generated_tokens,
    "{:,.0f}".format,
    "Generated tokens are those of all scored rollouts.",
    "They leave out what training on them costs",
)
ROLLOUTS = Cost(
    "rollouts",
    lambda step: step.rollouts,
    "{:,.0f}".format,
    "Rollouts count alike, whatever their length.",
    "They ignore lengths and training, and a dump lacks the groups that a filter has dropped",
)
TIME = Cost(
    "time", lambda step: step.seconds, _format_duration, "Time is that of the steps, so it needs equal hardware."
)
COSTS = {"compute": COMPUTE, "generated": GENERATED, "rollouts": ROLLOUTS, "time": TIME}
