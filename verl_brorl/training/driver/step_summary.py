"""The short line that ends each step, and the flag that would save much of a step's time."""

from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Any

# The label of each stage, and verl's timers that it adds up.
_STAGES = {
    "rollouts": ("gen", "switch_wait"),
    "reward model": ("reward",),
    "log-probabilities": ("old_log_prob", "ref", "values"),
    "update": ("adv", "update_critic", "update_actor"),
    "new weights": ("update_weights",),
    "saving": ("save_checkpoint",),
    "validation": ("testing",),
}
_LEAST_SHOWN = 0.05
_STEPS_KEPT, _STEPS_FOR_ADVICE = 100, 3
_LONG_WAIT, _LONG_WAIT_S = 0.25, 10.0  # a share of the step, and seconds
_ADVICE = {
    "brorl/wait_s/stragglers": "the last tenth of the rollouts. With brorl.mode=colocate_async they would start on the "
    "next prompts instead, at the price of training on rollouts of slightly older weights",
    "brorl/wait_s/reward": "the reward, after the last rollout had ended. Raise reward.num_workers, or "
    "brorl.rollout.reward_concurrency if you have set that",
}


class StepSummary:
    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._seconds: deque[float] = deque(maxlen=_STEPS_KEPT)  # with their validations
        self._long_waits = dict.fromkeys(_ADVICE, 0)  # steps in a row, until the advice has been given
        self._lines: list[str] = []

    def add_step(self, step: int, metrics: Mapping[str, Any], timings: Mapping[str, float]) -> None:
        """Queues the step's summary line: its accuracy, its time by stage, and the estimated time left."""
        self._seconds.append(seconds := timings["step"] + timings.get("testing", 0.0))
        shares = {name: sum(timings.get(key, 0.0) for key in keys) / seconds for name, keys in _STAGES.items()}
        spent = ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= _LEAST_SHOWN)
        accuracy = metrics.get("brorl/rollout/accuracy")
        parts = [] if accuracy is None else [f"{accuracy:.1%} right"]
        parts.append(f"{timedelta(seconds=round(seconds))} ({spent})")
        if step < self._last_step:
            parts.append(f"about {timedelta(seconds=round(fmean(self._seconds) * (self._last_step - step)))} left")
        self._advise_on_long_waits(metrics, timings["step"])
        self._lines.append(f"step {step} of {self._last_step}: {'; '.join(parts)}")

    def _advise_on_long_waits(self, metrics: Mapping[str, Any], seconds: float) -> None:
        """Queues advice, once, after several steps in a row in which the GPUs waited long for stragglers or rewards."""
        for name, steps in list(self._long_waits.items()):
            wait = metrics.get(name, 0.0)
            self._long_waits[name] = steps + 1 if wait >= max(_LONG_WAIT * seconds, _LONG_WAIT_S) else 0
            if self._long_waits[name] == _STEPS_FOR_ADVICE:
                del self._long_waits[name]
                self._lines.append(f"For {wait / seconds:.0%} of this step, the GPUs waited for {_ADVICE[name]}.")

    def show(self) -> None:
        """Prints the queued lines. The trainer calls this after verl has printed the step's metrics."""
        for line in self._lines:
            print(line, flush=True)
        self._lines.clear()
