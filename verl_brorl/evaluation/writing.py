"""From the journal to the files that users and `report` read."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_brorl.data.prompts import message_text
from verl_brorl.evaluation.journal import Journal
from verl_brorl.evaluation.problems import Problems
from verl_brorl.evaluation.results import PASS_RATES_FILE, RESPONSES_FILE
from verl_brorl.output_files import draft_of
from verl_brorl.problem_identity import problem_id, prompt_hash
from verl_brorl.rewards.thinking import after_thinking
from verl_brorl.run_log import FILE_NAME, Gaps, ProblemCount, RunLog, read_history

_BATCH_ROWS, _BATCH_CHARS = 2048, 2_000_000


@dataclass
class Totals:
    counts: list[ProblemCount] = field(default_factory=list)
    # By data source.
    cut_off: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    only_thinking: Counter[str] = field(default_factory=Counter)
    gaps: dict[str, Gaps] = field(default_factory=lambda: defaultdict(Gaps))


def write_results(folder: Path, journal: Journal, problems: Problems, settings: dict[str, Any]) -> Totals:
    totals, samples, correct = Totals(), [0] * problems.count, [0] * problems.count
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
            totals.gaps[source] += Gaps(0, entry["verifier_timeout"], entry["verifier_error"])
            yield entry | {"index": as_index(entry["index"])}

    def pass_rates() -> Iterable[dict[str, Any]]:
        for problem in problems:
            n, right, source = samples[problem.number], correct[problem.number], problem.data_source
            identity = problem_id(problem.messages, {"extra_info": problem.extra_info})
            hashes.append((prompt_hash(problem.messages), identity))
            totals.gaps[source] += Gaps(missing=settings["samples"] - n)
            totals.counts += [ProblemCount(source, identity, n, right)] if n else []
            text = "\n\n".join(message_text(message) for message in problem.messages if message["role"] != "system")
            row = {"data_source": source, "index": as_index(problem.row_index), "prompt": text, "problem": identity}
            yield row | {"samples": n, "correct": right, "pass_rate": right / n if n else None}

    columns = [("response", pa.string()), ("correct", pa.bool_()), ("finish_reason", pa.string())]
    columns += [("score", pa.float64()), ("tokens", pa.int64()), ("row", pa.int64()), ("sample", pa.int64())]
    columns += [("verifier_timeout", pa.bool_()), ("verifier_error", pa.bool_())]
    columns += [("token_ids", pa.list_(pa.int64())), ("log_probs", pa.list_(pa.float64()))] * settings["log_probs"]
    _write(folder / RESPONSES_FILE, pa.schema(names + columns), responses(), "response")
    columns = [("prompt", pa.string()), ("samples", pa.int64()), ("correct", pa.int64()), ("pass_rate", pa.float64())]
    _write(folder / PASS_RATES_FILE, pa.schema([*names, *columns, ("problem", pa.string())]), pass_rates(), "prompt")
    sampling = {name: settings[name] for name in ("temperature", "top_p", "top_k", "max_tokens")}
    with draft_of(folder / FILE_NAME) as draft:
        log = RunLog(draft.parent, 0, evaluated=settings["model"])
        log.record_validation(0, totals.counts, sampling=sampling, gaps=totals.gaps, prompt_hashes=hashes)
    totals.counts = read_history(folder).validations[0]  # where copies of a prompt are one problem
    return totals


def _write(path: Path, schema: pa.Schema, rows: Iterable[dict[str, Any]], longest: str) -> None:
    with draft_of(path) as draft, pq.ParquetWriter(draft, schema) as writer:
        batch, chars = [], 0
        for row in rows:
            row[longest] = row[longest].encode(errors="replace").decode()  # a cut can leave half of a character
            batch.append(row)
            if (chars := chars + len(row[longest])) > _BATCH_CHARS or len(batch) == _BATCH_ROWS:
                writer.write_table(pa.Table.from_pylist(batch, schema))
                batch, chars = [], 0
        writer.write_table(pa.Table.from_pylist(batch, schema))
