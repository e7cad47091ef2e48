"""Appends the records of a launch to its run log."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from verl_brorl.files.writing import append_lines
from verl_brorl.record.table import COUNTS, problem_ids
from verl_brorl.run_log.records import (
    FILE_NAME,
    VERSION,
    Gaps,
    ProblemCount,
    valid_entropy,
)


class RunLog:
    """Appends to the log in `folder`. `resumed_step` is 0 for a fresh run, and otherwise the checkpoint's step.

    `launch` is this launch's id, and `resumed_launch` that of the launch that saved the checkpoint.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        resumed_step: int,
        *,
        parent: Path | None = None,
        evaluated: str | None = None,
        val_only: bool = False,
        method: Mapping[str, Any] | None = None,
        visits: Mapping[str, list[Any]] | None = None,
        launch: str | None = None,
        resumed_launch: str | None = None,
    ) -> None:
        self._val_only_mark = {"val_only": True} if val_only else {}
        self._logged_hashes: set[tuple[str, str]] = set()
        self.path = Path(folder).absolute() / FILE_NAME
        self.path.parent.mkdir(parents=True, exist_ok=True)
        origin = {name: str(value) for name, value in (("parent", parent), ("evaluated", evaluated)) if value}
        optional = _without_nones(method=method, visits=visits, launch=launch, resumed_launch=resumed_launch)
        self._append("start", resumed_step=int(resumed_step), **origin, **optional)

    def record_step(
        self,
        step: int,
        *,
        seconds: float,
        generated_tokens: int,
        rollouts: int,
        accuracy: float | None,
        cap: float | None = None,
        entropy: float | None = None,
        token_entropy: float | None = None,
        trained_tokens: Mapping[str, int] | None = None,
        groups: Mapping[str, float] | None = None,
        skipped: int | None = None,
        visits: Mapping[str, list[Any]] | None = None,
        reward: float | None = None,
        reward_parts: Mapping[str, float] | None = None,
    ) -> None:
        """Appends a training step's figures to the log.

        `accuracy` is the share of right answers among the first rounds' rollouts, before any filter. `visits` are as
        `visit_columns` gives them.
        """
        self._append(
            "step",
            step=int(step),
            seconds=float(seconds),
            generated_tokens=int(generated_tokens),
            rollouts=int(rollouts),
            accuracy=None if accuracy is None or math.isnan(accuracy) else float(accuracy),
            **_without_nones(cap=cap, entropy=valid_entropy(entropy), token_entropy=valid_entropy(token_entropy)),
            **_without_nones(reward=float(reward) if reward is not None and math.isfinite(reward) else None),
            **_without_nones(trained_tokens=trained_tokens, groups=groups, skipped=skipped),
            **_without_nones(visits=visits, reward_parts=reward_parts),
        )

    def record_validation(
        self,
        step: int,
        counts: Iterable[ProblemCount],
        *,
        sampling: Mapping[str, Any] | None = None,
        gaps: Mapping[str, Gaps] | None = None,
        prompt_hashes: Iterable[tuple[str, str]] = (),
    ) -> None:
        """Appends a validation's counts to the log, adding up those with the same source and problem.

        `gaps` is by source. `sampling` has `temperature` (0 for greedy decoding), `top_p`, `top_k` (-1 for none) and
        `max_tokens`. `prompt_hashes` pairs each prompt's hash with its problem's id. A launch writes each pair once.
        """
        sources: dict[str, dict[str, list[int]]] = {}
        for count in counts:
            total = sources.setdefault(str(count.source), {}).setdefault(str(count.problem), [0, 0])
            total[0] += int(count.samples)
            total[1] += int(count.correct)
        gap_counts = None if gaps is None else {str(source): asdict(each) for source, each in gaps.items() if each}
        new_hashes = sorted(set(prompt_hashes) - self._logged_hashes)
        self._logged_hashes.update(new_hashes)
        optional = _without_nones(sampling=sampling, gaps=gap_counts, prompt_hashes=new_hashes or None)
        self._append("validation", step=int(step), counts=sources, **optional)

    def _append(self, kind: str, **fields: Any) -> None:
        """Writes one JSON line of this kind, with the format's version and the time."""
        record = {"version": VERSION, "kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **fields}
        record |= self._val_only_mark
        line = json.dumps(record, separators=(",", ":"), allow_nan=False, default=_to_json_type).encode() + b"\n"
        append_lines(self.path, line)


def visit_columns(visits: np.ndarray) -> dict[str, list[Any]]:
    """Returns a `VISIT` array as lists by field, for a line of the log. A column of zeros is left out."""
    return {"problem": problem_ids(visits)} | {name: visits[name].tolist() for name in COUNTS if visits[name].any()}


def _without_nones(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _to_json_type(value: Any) -> Any:
    """Converts a mapping or a numpy number to a type that `json.dumps` writes."""
    return dict(value) if isinstance(value, Mapping) else value.item()
