"""The scores and the comparison as CSV and as JSON. A row is one run's validation at one k."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, fields
from typing import Any

from verl_brorl.analysis.comparisons import Comparison
from verl_brorl.analysis.runs import sampled_differently
from verl_brorl.analysis.summaries import Score, benchmark_names
from verl_brorl.run_log import Gaps

_OF_A_TEST = ("difference", "low", "high", "p", "test_over", "verdict")


def _comparison_fields(scores: Sequence[Score], comparison: Comparison | None) -> list[dict[str, Any]]:
    """Returns each score's exported fields on the comparison with the control.

    They are empty except for a compared run's last validation.
    """
    if comparison is None:
        return [{} for _ in scores]
    found, last = {}, {score.validation.run: score.validation.step for score in scores}
    for method, seeds in comparison.methods.items():
        for k in comparison.ks:
            test: Sequence[Any] = [None] * len(_OF_A_TEST)
            if method != comparison.control:
                difference, is_over_seeds, verdict = comparison.result(method, k)
                test = [*map(float, difference), "seeds" if is_over_seeds else "problems", verdict]
            for reading, score in zip(seeds, comparison.seed_scores(method, k).tolist(), strict=True):
                found[reading.run.name, last[reading.run.name], k] = {
                    "method": method,
                    "control": comparison.control,
                    "problems": len(comparison.problems),
                    "cost": comparison.readings.cost.label,
                    "spent": reading.spent,
                    "run_score": score,
                    "method_score": comparison.score(method, k)[0],
                } | dict(zip(_OF_A_TEST, test, strict=True))
    return [found.get((score.validation.run, score.validation.step, score.k), {}) for score in scores]


def as_json(scores: Sequence[Score], comparison: Comparison | None, further: Mapping[str, dict[str, Any]]) -> str:
    """Returns the scores and the comparison as JSON text.

    `further` has, by a run's name, more fields for its last row. A run with no score gets a row for them.
    """
    rows: list[dict[str, Any]] = [
        {"model": (each := score.validation).run, "step": each.step, "k": score.k}
        | {"benchmarks": score.benchmarks, "mean": score.mean, "sampling": each.sampling}
        | {"gaps": {name: asdict(gaps) for name, gaps in each.benchmark_gaps.items()}}
        | ({"comparison": compared} if compared else {})
        for score, compared in zip(scores, _comparison_fields(scores, comparison), strict=True)
    ]
    last = {row["model"]: row for row in rows}
    for name, more in further.items():
        if name in last:
            last[name] |= more
        else:
            no_score: dict = {"step": None, "k": 1, "benchmarks": {}, "mean": None, "sampling": [], "gaps": {}}
            rows.append({"model": name} | no_score | more)
    return json.dumps(rows, indent=2) + "\n"


def as_csv(scores: Sequence[Score], comparison: Comparison | None) -> str:
    """Returns the scores and the comparison as CSV text.

    Scores stay numbers, so missing samples and verifier failures get columns of their own, where there are any.
    """
    names, validations, text = benchmark_names(scores), [score.validation for score in scores], io.StringIO()
    marked = sorted({name for each in validations for name in each.benchmark_gaps})
    differ, parts = sampled_differently(validations), _comparison_fields(scores, comparison)
    compared = list(max(parts, key=len, default=()))
    header = ["model", "step", "k", *names, "mean", *(f"{name} {gap.name}" for name in marked for gap in fields(Gaps))]
    rows: list[list[Any]] = [
        [each.run, each.step, score.k, *map(score.of, (*names, None))]
        + [count for name in marked for count in astuple(each.benchmark_gaps.get(name, Gaps()))]
        + ([each.settings] if differ else [])
        + list(map(part.get, compared))
        for score, each, part in zip(scores, validations, parts, strict=True)
    ]
    if differ:
        header.append("sampling")
    header += [f"comparison {name}" for name in compared]
    csv.writer(text).writerows(map(escape_formula, row) for row in (header, *rows))
    return text.getvalue()


def escape_formula(cell: Any) -> Any:
    """Returns the cell, after a quote if a spreadsheet would run it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@") else cell
