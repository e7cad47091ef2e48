"""A SandboxFusion service. One request carries one program and all of its tests."""

import threading
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from verl_brorl.rewards.sandbox.script import SandboxError, Toolkit, read_report, script

_RETRY = Retry(total=2, read=0, backoff_factor=0.5, status_forcelist=(429, 502, 503, 504), allowed_methods=None)


def run_code_url(url: str) -> str:
    """Returns the service's endpoint: the URL itself if it has a path, and otherwise with /run_code added."""
    return url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/run_code"


@cache
def slots(url: str, count: int) -> threading.Semaphore:
    """Returns the semaphore that bounds the requests that this process has open to one service."""
    return threading.Semaphore(count)


def run(url: str, max_concurrent: int, toolkit: Toolkit, job: str, patience_s: float) -> dict[str, Any]:
    """Runs the job on the SandboxFusion service, and returns the judge's report. Raises `SandboxError` without one."""
    request = {"code": script(toolkit, once=True), "language": "python", "stdin": job, "run_timeout": patience_s}
    try:
        with slots(url, max_concurrent), requests.Session() as session:
            session.mount(run_code_url(url), HTTPAdapter(max_retries=_RETRY))
            response = session.post(run_code_url(url), json=request, timeout=(10, patience_s + 30))
        response.raise_for_status()
        reply = response.json()
        outcome = reply.get("run_result") or {}
    except (requests.RequestException, AttributeError) as error:
        raise SandboxError(f"SandboxFusion gave no valid answer: {error}") from error
    # The judge reports a program's own failures, so any other status is the service's.
    complaint = f"{reply.get('status')} {reply.get('message') or outcome.get('status')} {outcome.get('stderr') or ''}"
    printed = outcome.get("stdout") if reply.get("status") == "Success" else ""
    return read_report(printed or "", complaint)
