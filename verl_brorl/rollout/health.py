"""Which rollout servers keep failing, as one worker sees it.

A server that fails at once is always the least loaded, so a balancer would send it nearly everything.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

_FAILURES_BEFORE_REST = 3
_FIRST_REST_S, _LONGEST_REST_S = 1.0, 60.0
# A response may take many minutes, so a probe passes if it has not failed within this time.
_PROBE_S = 5.0


@dataclass
class _Trouble:
    failures: int = 0  # in a row
    cause: str = ""
    rest_s: float = 0.0  # the length of its latest rest
    closed_until: float = 0.0
    needs_probe: bool = False


class ServerHealth:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._troubles: dict[str, _Trouble] = {}
        self._seen: set[str] = set()

    def failed(self, server: str, cause: str) -> None:
        trouble, now = self._troubles.setdefault(server, _Trouble()), self._clock()
        trouble.failures, trouble.cause = trouble.failures + 1, cause
        # Requests that were sent before a rest do not lengthen it.
        if trouble.failures >= _FAILURES_BEFORE_REST and not trouble.needs_probe:
            trouble.rest_s = min(2 * trouble.rest_s or _FIRST_REST_S, _LONGEST_REST_S)
            trouble.closed_until, trouble.needs_probe = now + trouble.rest_s, True

    def clear(self, server: str) -> None:
        self._troubles.pop(server, None)

    def sent_to(self, server: str) -> None:
        self._seen.add(server)
        if (trouble := self._troubles.get(server)) and trouble.needs_probe and self._clock() >= trouble.closed_until:
            trouble.closed_until, trouble.needs_probe = self._clock() + _PROBE_S, False

    def suspects(self) -> set[str]:
        """Those whose latest request failed."""
        return set(self._troubles)

    def closed(self) -> set[str]:
        return {server for server, trouble in self._troubles.items() if self._clock() < trouble.closed_until}

    def awaiting_probe(self) -> set[str]:
        return {server for server, trouble in self._troubles.items() if trouble.needs_probe}

    def rested(self) -> dict[str, str]:
        """Each one's last error. When all servers fail, all stay in use."""
        rested = {server: trouble.cause for server, trouble in self._troubles.items() if trouble.rest_s}
        return rested if self._seen - rested.keys() else {}
