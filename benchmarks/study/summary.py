"""Writes the study's plots, and its tables into the pages that hold them."""

import re
from pathlib import Path

from benchmarks.study import plots, runs, tables, verdict
from benchmarks.study.arms import CONTROL, ONE_FLAG, STUDIES
from verl_brorl.files.writing import write_atomically

ROOT = Path(__file__).absolute().parents[2]
PUBLISHED, PAGES = ROOT / "benchmarks/results", (ROOT / "README.md", ROOT / "benchmarks/README.md")
TABLE = re.compile(r"(?s)(<!-- the command writes the table of (\w+) -->\n\n)(.*?)(\n\n<!-- end -->)")


def _reported(curves):
    """The finished arms of each task: of the comparison of the recipes, and of one flag."""
    found, compared = {name: runs.reported(curves, name) for name in STUDIES}, {CONTROL, verdict.choice(curves)}
    of_recipes = {name: arms for name, arms in found.items() if arms and name not in ONE_FLAG}
    return of_recipes, {name: found[name] for name in plots.ONE_FLAG_TITLES if compared <= found[name].keys()}


def all_tables(out):
    of_recipes, of_one_flag = _reported(curves := runs.load(out))
    found = {name: tables.recipes(name, arms) for name, arms in of_recipes.items()}
    if of_one_flag:
        found["headline"] = tables.headline(of_one_flag, verdict.choice(curves))
        found |= {"one_flag": tables.one_flag(of_one_flag), "choice": tables.choice(curves)}
    return found | {"main_ppo": tables.agreement(out)}


def write(out):
    """Draws the plots, brings the pages up to date if these are their runs, and returns the tables."""
    of_recipes, of_one_flag = _reported(runs.load(out))
    for name, arms in of_recipes.items():
        write_atomically(out / f"{name}.png", plots.of_study(name, arms))
    if of_one_flag:
        write_atomically(out / "one_flag.png", plots.one_flag(of_one_flag))
    if of_goals := {name: arms for name, arms in of_one_flag.items() if name in verdict.GOALS}:
        write_atomically(out / "headline.png", plots.one_flag(of_goals))
    found = all_tables(out)
    for page in PAGES if out == PUBLISHED else ():
        text = TABLE.sub(lambda match: match[1] + found.get(match[2], match[3]) + match[4], page.read_text("utf-8"))
        write_atomically(page, text.encode())
    return "\n\n".join(f"{name}\n\n{table}" for name, table in found.items())
