"""The study's tables and plot, from the saved scores alone."""

import io
import json
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.study import runs
from benchmarks.study.arms import ARMS, GOAL, STUDIES
from benchmarks.study.sampling import scores
from benchmarks.study.trainer_runs import CHECKS
from verl_brorl.analysis.plots import COLOURS, tidy
from verl_brorl.files.writing import write_whole

ROOT = Path(__file__).absolute().parents[2]
PUBLISHED, PAGE = ROOT / "benchmarks/results", ROOT / "benchmarks/README.md"
TABLE = re.compile(r"(?s)(<!-- the command writes the table of (\w+) -->\n\n)(.*?)(\n\n<!-- end -->)")
_PLOTTED = (
    *("grpo", "prorl", "brorl", "maxrl", "no_growth", "adaptive", "rl_plus", "brorl_plus", "sft_grpo"),
    *("adaptive_experts", "grpo_32x128", "grpo_512x8", "brorl_32x128"),
)


def _spread(values):
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def _markdown(header, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] + ["---:"] * (len(header) - 1), *lines])


def _study_table(name, arms):
    task, budget, lines = STUDIES[name].task, STUDIES[name].budget, []
    start = [_spread([curve.at(0, k) for curve in next(iter(arms.values()))[1]]) for k in runs.MEASURES]
    for arm, (rate, curves) in arms.items():
        marks = [(budget / 4, "pass@1"), (budget, "pass@1"), (budget, "pass@k")]
        spent = [np.mean([curve.at(budget, column) for curve in curves]) for column in ("rollouts", "rows", "steps")]
        unscored = ARMS[arm].supervised_passes * task.pool  # a supervised start is scored only at its end
        goal = max(runs.cost_to_reach(GOAL, curves, budget), unscored)
        lines.append([f"`{arm}`", f"{rate:.0e}".replace("e-0", "e-")])
        lines[-1] += [_spread([curve.at(*mark) for curve in curves]) if mark[0] >= unscored else "" for mark in marks]
        lines[-1] += [*(f"{value:,.0f}" for value in spent), f"{goal:,}" if goal < np.inf else "not reached"]
    header = ["arm", "rate", f"pass@1 at {budget // 4:,}", "pass@1", f"pass@{task.samples}"]
    header += ["rollouts", "rows trained on", "steps", f"cost of {GOAL:g}%"]
    lines.insert(0, ["the start", "", "", *(text.removesuffix(" ± 0.0") for text in start), "", "", "", ""])
    columns = len(header) - all(line[-1] == "not reached" for line in lines[1:])
    return _markdown(header[:columns], [line[:columns] for line in lines])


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
        f"{measure}, {trainer}" for measure in ("pass@1", "pass@64", "cost") for trainer in ("`main_ppo`", "loop")
    ]
    return _markdown(["arm and task", "seeds", *measures], lines)


def tables(out):
    studies = {name: runs.reported(runs.load(out), name) for name in STUDIES}
    found = {name: _study_table(name, arms) for name, arms in studies.items() if arms}
    return found | {"main_ppo": _agreement_table(out)}


def _draw(axes, name, arms, measure, title):
    costs = np.linspace(0, STUDIES[name].budget, 201)
    for arm, (_, curves) in ((arm, each) for arm, each in arms.items() if arm in _PLOTTED):
        colour = COLOURS[_PLOTTED.index(arm)]
        values = np.array([curve.at(costs, measure) for curve in curves])
        style = "--" if ARMS[arm].reads_traces else "-"
        axes.plot(costs, values.mean(0), style, color=colour, label=arm, linewidth=2.2 if "adaptive" in arm else 1.2)
        axes.fill_between(costs, values.min(0), values.max(0), color=colour, alpha=0.1, linewidth=0)
    label = measure.replace("@k", f"@{STUDIES[name].task.samples}")
    axes.set(title=title, xlabel="cost: rollouts plus rows trained on", ylabel=f"held-out {label}, %")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)


def _plot(out):
    figure, curves = Figure(figsize=(12, 8), layout="constrained"), runs.load(out)
    cipher, stalled, first, wide = figure.subplots(2, 2).flat
    for axes, name, measure, title in (
        (cipher, "cipher", "pass@1", "The cipher"),
        (stalled, "stalled", "pass@1", "The cipher, from a stalled model"),
        (first, "multiplication", "pass@1", "Multiplication"),
        (wide, "multiplication", "pass@k", "Multiplication, with 64 tries"),
    ):
        if arms := runs.reported(curves, name):
            _draw(axes, name, arms, measure, title)
            if axes in (cipher, stalled):
                axes.legend(frameon=False, loc="lower right" if axes is cipher else "lower left", ncols=2, fontsize=9)
    cipher.set_ylim(50, 101)
    figure.suptitle(
        "Lines are means, and bands span the seeds. Dashed arms use traces. An arm has one colour throughout"
    )
    figure.savefig(image := io.BytesIO(), format="png", dpi=90, metadata={"Software": None})
    return image.getvalue()


def write(out):
    """Draws the plot, brings the README up to date if these are its runs, and returns the tables."""
    write_whole(out / "accuracy.png", _plot(out))
    found = tables(out)
    if out == PUBLISHED:
        page = TABLE.sub(lambda match: match[1] + found.get(match[2], match[3]) + match[4], PAGE.read_text("utf-8"))
        write_whole(PAGE, page.encode())
    return "\n\n".join(f"{name}\n\n{table}" for name, table in found.items())
