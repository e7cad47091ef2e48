"""What a reader must know to trust a report's figures. Each kind of caution is one line, however many runs it has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from verl_brorl.analysis.comparisons import Comparison
from verl_brorl.analysis.costs import COSTS, Cost
from verl_brorl.analysis.runs import MARK, Run, Validation, sampled_differently
from verl_brorl.analysis.seeds import share_prompt_order
from verl_brorl.run_log import Gaps

CAUTION = "Caution:"
_LISTED = 4


def join_first_few(names: Iterable[str], separator: str = ", ") -> str:
    """Joins the first few distinct names, and counts the rest as "and N more"."""
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return separator.join(names[:_LISTED]) + rest


def cautions(
    runs: Sequence[Run], comparison: Comparison | None, copies: Mapping[str, str], cost: Cost, wanted_cost: str
) -> list[str]:
    """Returns the warnings on a report's figures, the gravest first.

    `copies` has, by a run's name, that of the run that it repeats.
    """
    ends = [run.validation(step) for run in runs for step in _first_and_last_validation_steps(run)]
    readings = [] if comparison is None else [each for seeds in comparison.methods.values() for each in seeds]
    at_cost = [reading.run.validation(step) for reading in readings for step in reading.steps]
    shown = list({each.name: each for each in (*ends, *at_cost)}.values())
    lines = []
    if copies:
        repeated = join_first_few(f"{copy} repeats {original}" for copy, original in copies.items())
        lines.append(f"{repeated} at every step, and a copy is no seed. Give each run its own brorl.seed")
    if len(runs) > 1:
        compared = {*(each.run.name for each in readings), *copies}
        if comparison and (left_out := [run.name for run in runs if run.name not in compared and run.validated_steps]):
            why = "left out, for want of a validation after training or of the control's problems"
            lines.append(f"{why}: {join_first_few(left_out)}")
        if comparison:
            lines += _comparison_cautions(comparison)
        if cost is not COSTS[wanted_cost]:
            lacking = join_first_few(run.name for run in runs if not run.logs_compute)
            lines.append(f"the cost is {cost.label}, as compute is not logged in {lacking}. {cost.caveat}")
    lines += [*_sampling_cautions(shown), *_gap_cautions(shown), *_log_cautions(runs)]
    return [f"{CAUTION} {line}." for line in lines]


def _first_and_last_validation_steps(run: Run) -> list[int]:
    steps = run.attempted_validation_steps
    return [steps[0], steps[-1]] if len(steps) > 1 else steps


def _comparison_cautions(comparison: Comparison) -> Iterator[str]:
    """Yields what weakens a comparison: sparse validations, unknown costs, too few seeds, or unshared problems."""
    methods = comparison.methods
    if coarse := [each.run.name for seeds in methods.values() for each in seeds if each.is_coarse]:
        yield (
            f"no validation is near that cost in {join_first_few(coarse)}, so the intervals cover the one before "
            "and the one after. Lower trainer.test_freq"
        )
    if unknown := [r.run.name for seeds in methods.values() for r in seeds if r.spent is None and r.run.dumps]:
        yield f"the cost of {join_first_few(unknown)} is unknown, so the last validation counts. Name its rollouts too"
    is_trained = any(not each.run.history.evaluated for seeds in methods.values() for each in seeds)
    if is_trained and not all(comparison.result(method, 1).is_over_seeds for method in comparison.others):
        yield (
            "a test over problems tells these runs apart, and not their methods. For that, give each method a --group "
            "of runs with their own brorl.seed, whose scores vary"
        )
    if alike := [method for method, seeds in methods.items() if share_prompt_order([each.run for each in seeds])]:
        yield f"the seeds of {join_first_few(alike)} drew the same prompts, so they may vary too little. Set brorl.seed"
    if comparison.left_out:
        yield f"up to {comparison.left_out:,} problem(s) of a run are left out, as some other run lacks them"


def _sampling_cautions(validations: Sequence[Validation]) -> Iterator[str]:
    """Yields a warning if the validations' sampling settings differ, and one if some are not logged."""
    runs = defaultdict(list)
    for each in validations:
        runs[each.settings].append(each.run)
    unknown = runs.pop("", [])
    if sampled_differently(validations):
        settings = join_first_few((f"{settings} in {join_first_few(names)}" for settings, names in runs.items()), "; ")
        yield f"the sampling settings differ, which alone can move a score: {settings}"
    if unknown and len({each.run for each in validations}) > 1:
        yield f"the sampling settings are not logged in {join_first_few(unknown)}. Check that all runs have the same"


def _gap_cautions(validations: Sequence[Validation]) -> Iterator[str]:
    """Yields one line that names the benchmarks with missing samples or verifier failures, if there are any."""

    def counted(gaps: Gaps) -> str:
        kinds = {"missing sample": gaps.missing, "verifier time-out": gaps.timeouts, "verifier error": gaps.errors}
        return " and ".join(f"{count:,} {kind}(s)" for kind, count in kinds.items() if count)

    found = (
        f"{counted(gaps)} in {name} of {each.name}"
        for each in validations
        for name, gaps in each.benchmark_gaps.items()
    )
    if places := join_first_few(found, "; "):
        yield f"{MARK} marks a score with {places}"


def _log_cautions(runs: Sequence[Run]) -> Iterator[str]:
    """Yields warnings on the runs' logs, such as unreadable lines, missing steps or no validation."""
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for run in runs:
        for count, reason in run.faults():
            if count:
                found[reason][run.name] = count
    for reason, counts in found.items():
        yield f"{join_first_few(counts)}: {sum(counts.values()):,} {reason}"
    if unvalidated := [run.name for run in runs if not (run.validated_steps or run.dumps)]:
        cure = "Set trainer.val_before_train=true and trainer.test_freq"
        yield f"{join_first_few(unvalidated)}: no validation is logged. {cure}"
    if len(runs) > 1 and (undumped := [run.name for run in runs if run.dumps and not run.validated_steps]):
        yield f"{join_first_few(undumped)}: no validation is dumped. Name its trainer.validation_data_dir after it"
