"""Brings the error that ended the miniature run down to a few lines."""

import re
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from verl_brorl.config.preflight import error_of
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal import observations

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FRAME = re.compile(r'  File "(.*)", line (\d+)')
_OF_A_TRACEBACK = (
    "  ",
    "Traceback (most",
    "The above exception",
    "During handling of",
    "ray::",
    "RuntimeError: its thread",
)
_MOST_LINES, _LONGEST_LINE = 8, 400


class RecordFailure(Callback):
    """In the miniature's `main_ppo`."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if job_return.status == JobStatus.FAILED:
            error = error_of(job_return)
            cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            observations.record(observations.Failure(cause.rpartition("The first cause: ")[2]))


def shortened(text: str) -> str:
    """Without tracebacks, but with the place of the first error's last frame."""
    lines, place, has_place = [], "", False
    for line in _COLOUR.sub("", text).splitlines():
        if frame := _FRAME.match(line):
            place = f" (at {frame[1]}:{frame[2]})"
        elif line.strip() and not line.startswith(_OF_A_TRACEBACK):
            lines.append(line[:_LONGEST_LINE] + ("" if has_place else place))
            has_place = bool(place)
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES // 2], *lines[-_MOST_LINES // 2 :]])
