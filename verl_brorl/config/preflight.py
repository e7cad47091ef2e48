"""Before Ray starts, a launch applies its method, refuses what cannot work, and says what the plugin will do."""

import copy
import io
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from ray.exceptions import RayTaskError
from verl.utils import device

from verl_brorl.config.command import Command
from verl_brorl.config.derived import load_settings
from verl_brorl.config.paths import path_problems, record_launch
from verl_brorl.config.recipes import raw_values
from verl_brorl.config.refusals import check_launch
from verl_brorl.config.summary import launch_summary
from verl_brorl.errors import UsageError

_NO_GPU = (
    "verl-brorl: This machine has no GPU, so the run will hang or fail unless Ray joins a cluster. To try the command "
    "in miniature, add brorl.rehearse=true. To train on the CPU, put VERL_PLATFORM=cpu before the command and add the "
    "overlay: +recipe=cpu beside a method, or as in +recipe=[adaptive,cpu]."
)


class Preflight(Callback):
    """The callback that Hydra runs before `main_ppo` does anything, and again when it ends."""

    _command: Command | None = None

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Applies the method to the config and records the launch. Only here does a change reach `main_ppo`."""
        with _exit_on_error():
            self._command = Command(config)
            self._command.apply()
            record_launch(config, self._command.name)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Exits if the launch's settings or paths cannot work, and otherwise prints what the plugin will do."""
        with _exit_on_error():
            if self._command is None and "hydra" in config:
                self._command = _multirun_command(config)
            if not (rehearses := load_settings(config).rehearse):
                _check_platform(config)
            check_launch(config)
            if problems := list(path_problems(config)):
                raise UsageError("\n".join(problems))
        if self._command:
            print(launch_summary(config, self._command), flush=True)
        # Not a refusal, because the head node of a cluster need not have a GPU.
        if not (rehearses or os.getenv("VERL_PLATFORM") or device.is_cuda_available or device.is_npu_available):
            print(_NO_GPU, flush=True)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """Exits with the message and no traceback if the job failed with a `UsageError` after Ray had started."""
        if job_return.status != JobStatus.FAILED or os.getenv("HYDRA_FULL_ERROR"):
            return
        if isinstance(error := original_error(job_return), UsageError):
            sys.exit(f"verl-brorl: {error}")


def _multirun_command(config: DictConfig) -> Command:
    """Returns the command of a --multirun job, and refuses it if its method would have to change the config.

    Under --multirun, Hydra calls no callback until it has copied the job's config.
    """
    command = Command(applied := copy.deepcopy(config))
    command.apply()
    before = raw_values(config)
    if changed := [key for key, value in raw_values(applied).items() if value != before.get(key)]:
        raise UsageError(f"Under --multirun, the plugin cannot set {', '.join(changed)}. Launch each run by itself.")
    return command


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Turns an exception into an exit, since Hydra would only warn of a callback's exception and start the run."""
    try:
        yield
    except UsageError as error:
        sys.exit(f"verl-brorl: {error}")
    except Exception:
        sys.exit(f"{traceback.format_exc()}verl-brorl: The launch stopped on the error above.")


def original_error(failed: JobReturn) -> BaseException:
    """Returns a failed job's error as it was first raised. Ray wraps an error once for each process that it passes."""
    try:
        with redirect_stderr(io.StringIO()):
            return failed.return_value  # which prints all flags, and raises
    except Exception as wrapped:
        error: BaseException = wrapped
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def _check_platform(config: DictConfig) -> None:
    """Refuses VERL_PLATFORM=cpu without the cpu recipe, since verl would wait for ever for the CPUs of a cluster."""
    if os.getenv("VERL_PLATFORM", "").strip().lower() == "cpu" and config.trainer.device != "cpu":
        raise UsageError(
            "VERL_PLATFORM=cpu needs the overlay: +recipe=cpu, or +recipe=[NAME,cpu]. With GPUs, unset it."
        )
