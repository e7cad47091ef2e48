"""Turns SIGTERM and SIGUSR1 into a request that the trainer save and stop, and then into a status to requeue on."""

import os
import signal
import sys
import threading
from typing import Any

import ray
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from ray._private.worker import _post_init_hooks
from ray.experimental.internal_kv import _internal_kv_exists, _internal_kv_put

from verl_brorl.config.preflight import original_error
from verl_brorl.errors import Preempted, UsageError

REQUEUE_STATUS = os.EX_TEMPFAIL
# Ray would wait for a minute, and then end the process with status 1.
_RAY_IS_GONE_AFTER_S = 20


def _stop_request_key() -> str:
    """Returns the key of this job's stop request in Ray's own store, which a trainer on another node can read."""
    return f"verl_brorl/stop/{ray.get_runtime_context().get_job_id()}"


def stop_is_requested() -> bool:
    """Returns whether a signal to the launching process has asked this job to save and stop."""
    return bool(_internal_kv_exists(_stop_request_key()))


class Preemption(Callback):
    """The Hydra callback that handles the signals, in the process that the user started."""

    def __init__(self) -> None:
        self._received: signal.Signals | None = None
        self._has_ended = threading.Event()

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Starts to handle SIGUSR1 at once, and SIGTERM as soon as Ray has started."""
        signal.signal(signal.SIGUSR1, self._on_signal)
        # Ray's processes inherit the mask, so they outlive a SIGUSR1 that is sent to the whole job. That would not do
        # for SIGTERM, with which they end their own children.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        if ray.is_initialized():
            self._install_handlers()
        else:
            _post_init_hooks.append(self._install_handlers)  # since `ray.init` installs its own handler of SIGTERM

    def _install_handlers(self) -> None:
        """Handles SIGTERM, unblocks SIGUSR1, and passes on a signal that came before Ray had started."""
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGUSR1})
        if self._received:
            self._on_signal(self._received, None)

    def _on_signal(self, number: int, frame: object) -> None:
        """Records the signal, tells the user, and starts a thread that asks the trainer to stop."""
        self._received = signal.Signals(number)
        # Not `print`, which the signal may have interrupted.
        os.write(2, f"verl-brorl: On {self._received.name}, the run stops as soon as that is safe.\n".encode())
        if ray.is_initialized():
            threading.Thread(target=self._repeat_stop_request, args=(_stop_request_key(),), daemon=True).start()

    def _repeat_stop_request(self, key: str) -> None:
        """Writes the stop request each second until the job ends. Exits if Ray no longer answers."""
        while not self._has_ended.is_set():
            request = threading.Thread(target=_internal_kv_put, args=(key, b"stop"), daemon=True)
            request.start()
            request.join(_RAY_IS_GONE_AFTER_S)
            if request.is_alive() and not self._has_ended.is_set():
                os.write(2, b"verl-brorl: Ray has ended too, so the run could not save.\n")
                os._exit(REQUEUE_STATUS)
            self._has_ended.wait(1)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """Exits with the requeue status if a signal has stopped the run.

        A run that has finished needs no requeue, and one that was refused would be refused again.
        """
        self._has_ended.set()
        if self._received and job_return.status == JobStatus.FAILED:
            if isinstance(error := original_error(job_return), UsageError):
                return
            outcome = error if isinstance(error, Preempted) else f"It could not save: {error}"
            print(f"verl-brorl: {self._received.name} has stopped the run. {outcome}", file=sys.stderr, flush=True)
            sys.exit(REQUEUE_STATUS)
