"""Logs of simulated runs, with visits and names."""

from dataclasses import asdict

import numpy as np

from verl_brorl.config.settings import Settings
from verl_brorl.record.table import make_visits
from verl_brorl.run_log import visit_columns


def method(recipe="adaptive", n=8, **changes):
    """A double underscore in a name stands for a dot."""
    settings = asdict(Settings())
    for key, value in changes.items():
        part, name = key.split("__")
        settings[part][name] = value
    return {"recipe": recipe, "n": n} | {name: settings[name] for name in ("choice", "grow", "expert", "revisit")}


def key(number):
    return f"{number:016x}"


def log_visits(log, step, visits, **figures):
    """`visits` has, by a problem's id, the right ones of 8 rollouts, or all four counts."""
    rows = make_visits((problem, *((8, each, 0, 0) if np.isscalar(each) else each)) for problem, each in visits.items())
    wrong, right = (float(np.mean(rows["right"] == count)) for count in (0, rows["samples"]))
    log.record_step(
        step,
        seconds=1,
        generated_tokens=100,
        rollouts=int(rows["samples"].sum()),
        accuracy=rows["right"].sum() / rows["samples"].sum(),
        groups={"all_wrong": wrong, "mixed": max(0, 1 - wrong - right), "all_right": right},
        visits=visit_columns(rows),
        **figures,
    )
