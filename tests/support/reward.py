"""A reward that a random model earns about a third of the time, with the faults that a row's extra_info asks for."""

import os
import re
import threading
from collections import Counter
from pathlib import Path

_lock = threading.Lock()
_calls = Counter()


def _is_first(name, extra_info, response, length):
    """One response a prompt: the first that is so long. It is kept in a file, to outlive a restart of the process."""
    if len(response) < length:
        return False
    file = Path(os.environ["TEST_RUN_FOLDER"], f"{name}_{extra_info['index']}")
    with _lock:
        if not file.exists():
            file.write_text(response)
        return file.read_text() == response


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    fault = (extra_info or {}).get("fault")
    if fault == "always" or (fault and _is_first("victim", extra_info, solution_str, 8)):
        if fault == "nan":
            return {"score": float("nan"), "acc": 0.0}
        if fault == "hang":
            threading.Event().wait()
        while fault == "spin":
            pass
        if fault == "freeze":
            re.match(r"(a+)+$", "a" * 64 + "b")  # never lets go of the interpreter
        if fault == "crash":
            os._exit(1)
        raise KeyError("the test reward broke")
    correct = float(ground_truth in solution_str)
    if ground_truth == "first":
        correct = float(_is_first("first", extra_info, solution_str, 4))
    if ground_truth == "555...3":
        correct = float(solution_str.startswith("555") and not set("346").isdisjoint(solution_str))
    if ground_truth == "later":  # right once, after a first round of four. The run needs a single reward process
        with _lock:
            _calls[extra_info["index"]] += 1
            correct = float(_calls[extra_info["index"]] == 6)
    return {"score": correct, "acc": correct}


def graded(data_source, solution_str, ground_truth, extra_info=None):
    """A plain number: right answers differ above 1, and wrong ones below 0."""
    digits = sum(map(str.isdigit, solution_str)) / 10
    return 1.5 - digits / 2 if compute_score(data_source, solution_str, ground_truth, extra_info)["acc"] else digits - 1
