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

from verl_brorl.config.preflight import error_of
from verl_brorl.errors import Preempted, UsageError

REQUEUE_STATUS = os.EX_TEMPFAIL
# Ray would wait for a minute, and then end the process with status 1.
_RAY_IS_GONE_AFTER_S = 20


def _request_key() -> str:
    """The trainer may be on another node, so the request goes through Ray's own store."""
    return f"verl_brorl/stop/{ray.get_runtime_context().get_job_id()}"


def stop_is_requested() -> bool:
    return bool(_internal_kv_exists(_request_key()))


class Preemption(Callback):
    """Hydra calls this in the process that the user started."""

    def __init__(self) -> None:
        self._received: signal.Signals | None = None
        self._has_ended = threading.Event()

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        signal.signal(signal.SIGUSR1, self._on_signal)
        # Ray's processes inherit the mask, so they outlive a SIGUSR1 that is sent to the whole job. That would not do
        # for SIGTERM, with which they end their own children.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        if ray.is_initialized():
            self._listen()
        else:
            _post_init_hooks.append(self._listen)  # since `ray.init` installs its own handler of SIGTERM

    def _listen(self) -> None:
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGUSR1})
        if self._received:
            self._on_signal(self._received, None)

    def _on_signal(self, number: int, frame: object) -> None:
        self._received = signal.Signals(number)
        # Not `print`, which the signal may have interrupted.
        os.write(2, f"verl-brorl: On {self._received.name}, the run stops as soon as that is safe.\n".encode())
        if ray.is_initialized():
            threading.Thread(target=self._keep_asking, args=(_request_key(),), daemon=True).start()

    def _keep_asking(self, key: str) -> None:
        """A request that gets no answer shows that the signal has ended Ray too."""
        while not self._has_ended.is_set():
            request = threading.Thread(target=_internal_kv_put, args=(key, b"stop"), daemon=True)
            request.start()
            request.join(_RAY_IS_GONE_AFTER_S)
            if request.is_alive() and not self._has_ended.is_set():
                os.write(2, b"verl-brorl: Ray has ended too, so the run could not save.\n")
                os._exit(REQUEUE_STATUS)
            self._has_ended.wait(1)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """A run that has finished needs no requeue, and one that was refused would be refused again."""
        self._has_ended.set()
        if self._received and job_return.status == JobStatus.FAILED:
            if isinstance(error := error_of(job_return), UsageError):
                return
            outcome = error if isinstance(error, Preempted) else f"It could not save: {error}"
            print(f"verl-brorl: {self._received.name} has stopped the run. {outcome}", file=sys.stderr, flush=True)
            sys.exit(REQUEUE_STATUS)
