"""The study's tables, from the saved scores alone, and the page that holds them."""

import json
import re
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.study import plots, runs
from benchmarks.study.arms import ARMS, GOAL, ONE_FLAG, STUDIES
from benchmarks.study.sampling import scores
from benchmarks.study.trainer_runs import CHECKS
from verl_brorl.files.writing import write_atomically

ROOT = Path(__file__).absolute().parents[2]
PUBLISHED, PAGE = ROOT / "benchmarks/results", ROOT / "benchmarks/README.md"
TABLE = re.compile(r"(?s)(<!-- the command writes the table of (\w+) -->\n\n)(.*?)(\n\n<!-- end -->)")


def _spread(values):
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def _rate(rate):
    return f"{rate:.0e}".replace("e-0", "e-")


def _markdown(header, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] + ["---:"] * (len(header) - 1), *lines])


def _study_table(name, arms):
    task, budget = STUDIES[name].task, STUDIES[name].budget
    start = [_spread([curve.at(0, k) for curve in next(iter(arms.values()))[1]]) for k in runs.MEASURES]
    lines = [["the start", "", *(text.removesuffix(" ± 0.0") for text in start), ""]]
    for arm, (rate, curves) in arms.items():
        ends = [_spread([curve.at(budget, measure) for curve in curves]) for measure in runs.MEASURES]
        unscored = ARMS[arm].supervised_passes * task.pool  # a supervised start is scored only at its end
        goal = max(runs.cost_to_reach(GOAL, curves, budget), unscored)
        lines.append([f"`{arm}`", _rate(rate), *ends, f"{goal:,}" if goal < np.inf else "never"])
    header = ["arm", "rate", "pass@1", f"pass@{task.samples}", f"cost of {GOAL:g}%"]
    if all(line[-1] == "never" for line in lines[1:]):
        header.pop()
    return _markdown(header, [line[: len(header)] for line in lines])


def _rates_table(curves, name):
    """The tuning runs, in which alone every arm has every rate."""
    study, lines = STUDIES[name], []
    for arm in runs.reported(curves, name):
        lines.append([f"`{arm}`"])
        for measure, rate in product(runs.MEASURES, study.rates):
            tuning = [curves[run] for run in runs.tuning_runs(name, [arm]) if run.rate == rate]
            lines[-1].append(_spread([curve.at(study.budget, measure) for curve in tuning]))
    first, *others = map(_rate, study.rates)
    header = [text for k in (1, study.task.samples) for text in (f"pass@{k}, {first}", *others)]
    return _markdown(["arm", *header], lines)


def _agreement_table(out):
    lines = []
    for check in CHECKS:
        files = [list(check.files(out, trainer).values()) for trainer in ("main_ppo", "loop")]
        if all(file.exists() for each in files for file in each):
            both = [[json.loads(file.read_text()) for file in each] for each in files]
            line = [f"`{check.arm}`, {check.task.name}", str(check.seeds)]
            line += [_spread([scores(run["correct"], check.task)[k] for run in each]) for k in (0, 1) for each in both]
            line += [f"{np.mean([run['rollouts'] + run['rows'] for run in each]):,.0f}" for each in both]
            lines.append(line)
    measures = [
        f"{measure}, {trainer}" for measure in ("pass@1", "pass@k", "cost") for trainer in ("`main_ppo`", "loop")
    ]
    return _markdown(["arm and task", "seeds", *measures], lines)


def _reported(out):
    curves = runs.load(out)
    return {name: arms for name in STUDIES if name not in ONE_FLAG and (arms := runs.reported(curves, name))}


def tables(out):
    found = {name: _study_table(name, arms) for name, arms in _reported(out).items()}
    curves = runs.load(out)
    if "puzzles" in found:
        found["rates"] = _rates_table(curves, "puzzles")
    return found | {"main_ppo": _agreement_table(out)}


def write(out):
    """Draws the plots, brings the README up to date if these are its runs, and returns the tables."""
    studies = _reported(out)
    for name, arms in studies.items():
        write_atomically(out / f"{name}.png", plots.of_study(name, arms))
    if "maze" in studies:
        write_atomically(out / "headline.png", plots.headline(studies))
    found = tables(out)
    if out == PUBLISHED:
        page = TABLE.sub(lambda match: match[1] + found.get(match[2], match[3]) + match[4], PAGE.read_text("utf-8"))
        write_atomically(PAGE, page.encode())
    return "\n\n".join(f"{name}\n\n{table}" for name, table in found.items())
