"""From the journal to the files that users and `report` read, and to the tables of pass@k and pass rates."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_brorl.analysis.scores import Counts, Pairing, by_source, pass_rates
from verl_brorl.core.coverage import mixed_share
from verl_brorl.evaluation.journal import Journal
from verl_brorl.evaluation.problems import Problems
from verl_brorl.files.evaluations import PASS_RATES_FILE, RESPONSES_FILE
from verl_brorl.files.migrations import prompt_hash
from verl_brorl.files.writing import atomic_output
from verl_brorl.rewards.thinking import after_thinking
from verl_brorl.run_log import FILE_NAME, Gaps, ProblemCount, RunLog, read_history
from verl_brorl.text.identity import ProblemIds, without_gold
from verl_brorl.text.prompts import message_text
from verl_brorl.text.terminal import BLANK, Table, percent

_BATCH_ROWS, _BATCH_CHARS = 2048, 2_000_000

_SMALL_N = 8


@dataclass
class Totals:
    right_at: float
    counts: list[ProblemCount] = field(default_factory=list)
    # By data source.
    cut_off: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    only_thinking: Counter[str] = field(default_factory=Counter)
    scores: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # their sum
    best_grade: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # at least 0
    gaps: dict[str, Gaps] = field(default_factory=lambda: defaultdict(Gaps))
    is_graded: bool = False  # some score says more than its verdict

    @property
    def best_grade_if_never_right(self) -> dict[str, float]:
        """Returns the best grade of each source at which a scorer gives partial credit, but no response is right."""
        solved = {count.source for count in self.counts if count.correct}
        return {source: best for source, best in sorted(self.best_grade.items()) if best and source not in solved}


def write_results(folder: Path, journal: Journal, problems: Problems, settings: dict[str, Any]) -> Totals:
    """Writes the responses, the pass rates and a run log from the journal, and returns the totals."""
    totals, samples, correct = Totals(journal.scoring.right_at), [0] * problems.count, [0] * problems.count
    hashes: list[tuple[str, str]] = []
    as_index = str if problems.has_text_index else int
    names = [("data_source", pa.string()), ("index", pa.string() if problems.has_text_index else pa.int64())]

    def responses() -> Iterable[dict[str, Any]]:
        for entry in journal:
            samples[entry["row"]] += 1
            correct[entry["row"]] += entry["correct"]
            source, is_cut_off, response = entry["data_source"], entry["finish_reason"] == "length", entry["response"]
            only_thinking = entry["still_thinking"] or (response.strip() and not after_thinking(response).strip())
            totals.cut_off[source] += is_cut_off
            totals.only_thinking[source] += bool(only_thinking and not (is_cut_off or entry["correct"]))
            totals.tokens[source] += entry["tokens"] or 0
            totals.scores[source] += entry["score"]
            if entry["grade"] and not entry["still_thinking"]:
                totals.best_grade[source] = max(totals.best_grade[source], entry["grade"])
            totals.is_graded |= entry["score"] != entry["correct"]
            totals.gaps[source] += Gaps(0, entry["verifier_timeout"], entry["verifier_error"])
            yield entry | {"index": as_index(entry["index"])}

    def pass_rates() -> Iterable[dict[str, Any]]:
        ids = ProblemIds((problem.messages, problem.row) for problem in problems)
        for problem in problems:
            n, right, source = samples[problem.number], correct[problem.number], problem.data_source
            identity = ids.id_for(problem.messages, problem.row)
            hashes.append((prompt_hash(problem.messages), without_gold(identity)))
            totals.gaps[source] += Gaps(missing=settings["samples"] - n)
            if n:
                totals.counts.append(ProblemCount(source, identity, n, right))
            text = "\n\n".join(message_text(message) for message in problem.messages if message["role"] != "system")
            row = {"data_source": source, "index": as_index(problem.row_index), "prompt": text, "problem": identity}
            yield row | {"samples": n, "correct": right, "pass_rate": right / n if n else None}

    columns = [("response", pa.string()), ("correct", pa.bool_()), ("finish_reason", pa.string())]
    columns += [("score", pa.float64()), ("tokens", pa.int64()), ("row", pa.int64()), ("sample", pa.int64())]
    columns += [("verifier_timeout", pa.bool_()), ("verifier_error", pa.bool_())]
    if settings["log_probs"]:
        columns += [("token_ids", pa.list_(pa.int64())), ("log_probs", pa.list_(pa.float64()))]
    _write_parquet(folder / RESPONSES_FILE, pa.schema(names + columns), responses(), "response")
    columns = [("prompt", pa.string()), ("samples", pa.int64()), ("correct", pa.int64()), ("pass_rate", pa.float64())]
    _write_parquet(
        folder / PASS_RATES_FILE, pa.schema([*names, *columns, ("problem", pa.string())]), pass_rates(), "prompt"
    )
    sampling = {name: settings[name] for name in ("temperature", "top_p", "top_k", "max_tokens")}
    with atomic_output(folder / FILE_NAME) as draft:
        log = RunLog(draft.parent, 0, evaluated=settings["model"])
        log.record_validation(0, totals.counts, sampling=sampling, gaps=totals.gaps, prompt_hashes=hashes)
    totals.counts = read_history(folder).validations[0]  # where copies of a prompt are one problem
    return totals


def _write_parquet(path: Path, schema: pa.Schema, rows: Iterable[dict[str, Any]], text_column: str) -> None:
    """Writes the rows in batches, which are bounded by their number and by the size of their `text_column`."""
    with atomic_output(path) as draft, pq.ParquetWriter(draft, schema) as writer:
        batch, chars = [], 0
        for row in rows:
            row[text_column] = row[text_column].encode(errors="replace").decode()  # a cut can leave half of a character
            batch.append(row)
            if (chars := chars + len(row[text_column])) > _BATCH_CHARS or len(batch) == _BATCH_ROWS:
                writer.write_table(pa.Table.from_pylist(batch, schema))
                batch, chars = [], 0
        writer.write_table(pa.Table.from_pylist(batch, schema))


def summary_tables(totals: Totals) -> list[Table]:
    """Returns the table of each source's pass@k and, with several samples, one of its prompts' use for training."""
    sources = dict(sorted(by_source(totals.counts).items()))
    most = max(count.samples for count in totals.counts)
    ks = sorted({k for counts in sources.values() for k in Pairing([], counts).ks})
    marked = {source: f"{source} *" if gaps else source for source, gaps in totals.gaps.items()}
    scores = [
        [marked[source], f"{len(counts):,}", f"{(n := sum(count.samples for count in counts)):,}"]
        + [percent(pass_rates(counts, k).mean()) if k <= _fewest_samples(counts) else BLANK for k in ks]
        + ([f"{totals.scores[source] / n:.3g}"] if totals.is_graded else [])
        + [f"{totals.tokens[source] / n:,.0f}" if totals.tokens[source] else BLANK]
        + [f"{totals.cut_off[source]:,}", f"{totals.gaps[source].missing:,}"]
        for source, counts in sources.items()
    ]
    score_columns = [*(f"pass@{k}" for k in ks), *(["mean score"] if totals.is_graded else [])]
    scores += [
        [marked[source], "0", "0", *[BLANK] * (len(score_columns) + 2), f"{gaps.missing:,}"]
        for source, gaps in sorted(totals.gaps.items())
        if source not in sources
    ]
    header = ["source", "problems", "samples", *score_columns, "mean tokens", "cut off", "failed"]
    tables = [Table("Scores", header, scores, notes=list(_caveats(totals)))]
    if most == 1:
        return tables
    sizes = [k for k in ks if k > 1]
    rows = [
        [marked[source], percent(_never_right_share(counts)), percent(_always_right_share(counts))]
        + [percent(_mixed_group_share(counts, n)) if n <= _fewest_samples(counts) else BLANK for n in sizes]
        for source, counts in sources.items()
    ]
    header = ["source", "never right", "always right", *(f"useful at N={n}" for n in sizes)]
    advice = suggest_method(totals.counts)
    if short := totals.best_grade_if_never_right:
        others = [count for count in totals.counts if count.source not in short]
        advice = f"{suggest_method(others)} " if others else ""
        advice += f"No suggestion covers {', '.join(short)}, where right_at may be too high."
    notes = ["A group is useful if it has both a right and a wrong rollout.", advice]
    return [*tables, Table("Prompts, for training", header, rows, notes=notes)]


def _caveats(totals: Totals) -> Iterator[str]:
    """Yields warnings on the scores: too high a `right_at`, missing samples, verifier failures, and no answers."""
    for source, best in totals.best_grade_if_never_right.items():
        yield (
            f"{source}: no response is right, since the best got {best:.7g} and right_at is {totals.right_at:g}. If a "
            f'right answer gets that, put "right_at": {best:.7g} in --reward-kwargs and run the command again, which '
            "neither samples nor calls your scorer. In training, set brorl.right_at."
        )
    for source, gaps in sorted(totals.gaps.items()):
        if gaps.missing:
            yield f"{source}: {gaps.missing:,} sample(s) are missing, so the score is of the others only."
        if gaps.timeouts or gaps.errors:
            yield f"{source}: {gaps.timeouts:,} verifier time-out(s) and {gaps.errors:,} error(s) count as wrong."
        if count := totals.only_thinking[source]:
            yield (
                f"{source}: {count:,} finished response(s) are all reasoning, and count as wrong. "
                "A server's reasoning parser that does not fit the model can cause that."
            )


def _fewest_samples(counts: Counts) -> int:
    return min(count.samples for count in counts)


def _never_right_share(counts: Counts) -> float:
    return fmean(count.correct == 0 for count in counts)


def _always_right_share(counts: Counts) -> float:
    return fmean(count.correct == count.samples for count in counts)


def _mixed_group_share(counts: Counts, n: int) -> float:
    """Returns the expected share of groups of `n` rollouts that have both a right and a wrong one."""
    return fmean(mixed_share(count.samples, count.correct, min(n, count.samples)) for count in counts)


def suggest_method(counts: Counts) -> str:
    """Returns a sentence on how to train on prompts with these pass rates, by the rules of docs/training.md."""
    most = max(count.samples for count in counts)
    if most < _SMALL_N:
        return f"For a suggestion, draw at least {_SMALL_N} samples a prompt, and better 64."
    if _always_right_share(counts) >= 0.5:
        return "Suggestion: most prompts are always right. Drop them with `prepare --pass-rates --max-pass-rate 0.9`."
    if _never_right_share(counts) >= 0.5:
        return (
            "Suggestion: most prompts are never right. Get traces with `prepare --traces-from`, train on them with "
            "supervision, and then use +method=adaptive with brorl.expert.key=target."
        )
    gain_of_large_groups = _mixed_group_share(counts, most) - _mixed_group_share(counts, _SMALL_N)
    if _never_right_share(counts) >= 0.1 or gain_of_large_groups >= 0.1:
        return "Suggestion: +method=adaptive, since some prompts need more rollouts than a small group has."
    return "Suggestion: +recipe=prorl or +recipe=grpo. Small groups are already useful, so a large N would add little."
