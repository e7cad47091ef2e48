"""The rows that are evaluated. They are read anew for each pass, since tests for code can be large."""

import hashlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import read_verl_rows
from verl_brorl.rewards.scoring import require_scorable
from verl_brorl.text.identity import given_fields, has_media
from verl_brorl.text.prompts import Message, is_chat

VALIDATE_ONLY = (
    "actor_rollout_ref.model.path=MODEL trainer.default_local_dir=FOLDER trainer.val_only=true "
    "trainer.val_before_train=true actor_rollout_ref.rollout.val_kwargs.do_sample=true "
    "actor_rollout_ref.rollout.val_kwargs.temperature=0.6 actor_rollout_ref.rollout.val_kwargs.n=SAMPLES"
)
_SINGLE_TURN = "single_turn_agent"
_TOOL_FIELDS = ("tools_kwargs", "need_tools_kwargs", "interaction_kwargs", "tool_selection")


class Problem(NamedTuple):
    number: int  # counted through all files
    data_source: str
    row_index: int | str
    messages: list[Message]
    gold: Any
    extra_info: dict[str, Any]

    @property
    def row(self) -> dict[str, Any]:
        """Returns the gold and `extra_info` in the layout of a row of verl's data."""
        return {"reward_model": {"ground_truth": self.gold}, "extra_info": self.extra_info}


class Problems:
    def __init__(self, paths: Sequence[str], limit: int | None, reward_kwargs: Mapping[str, Any]) -> None:
        """Refuses rows that cannot be scored, before any model loads."""
        self._paths, self._limit = paths, limit
        digest, extra_info_digest, self.count, self.has_text_index = hashlib.sha256(), hashlib.sha256(), 0, False
        for problem in self:
            require_scorable(problem.data_source, problem.gold, **reward_kwargs)
            digest.update(json.dumps(problem[:-1], sort_keys=True, default=str).encode())
            extra_info_digest.update(json.dumps(problem.extra_info, sort_keys=True, default=str).encode())
            self.count += 1
            self.has_text_index |= not isinstance(problem.row_index, int)
        if not self.count:
            raise UsageError("the data has no rows")
        # The second is of what only the reward reads.
        self.digest, self.extra_info_digest = digest.hexdigest(), extra_info_digest.hexdigest()

    def __iter__(self) -> Iterator[Problem]:
        rows = (
            (path, *row) for path in self._paths for row in islice(read_verl_rows(path, progress=False), self._limit)
        )
        for number, (path, place, row) in enumerate(rows):
            messages, reward_model, extra_info = row.get("prompt"), row.get("reward_model"), row.get("extra_info") or {}
            if not (messages and is_chat(messages) and isinstance(reward_model, dict) and isinstance(extra_info, dict)):
                raise UsageError(f"{path}, {place}, is not in verl's format. Convert it with `verl-brorl prepare`")
            if any(row.get(media) for media in ("images", "videos", "audios")) or any(map(has_media, messages)):
                raise self._needs_trainer_error(f"{path}, {place}, has images, video or sound")
            needs_tools = row.get("tools") or any(given_fields(extra_info.get(name)) for name in _TOOL_FIELDS)
            needs_agent = row["agent_name"] != _SINGLE_TURN if row.get("agent_name") else needs_tools
            if needs_agent:
                raise self._needs_trainer_error(f"{path}, {place}, is for an agent with tools or several turns")
            index = number if extra_info.get("index") is None else extra_info["index"]
            yield Problem(
                number, str(row.get("data_source")), index, messages, reward_model.get("ground_truth"), extra_info
            )

    def _needs_trainer_error(self, cause: str) -> UsageError:
        """Returns the error for a row that `evaluate` cannot sample, with the trainer's command that can."""
        files = shlex.quote(f"data.val_files={json.dumps(list(self._paths), separators=(',', ':'))}")
        return UsageError(
            f"{cause}, but `evaluate` samples one turn of text. Have the trainer score it, with the flags that you "
            "train with, and then run `verl-brorl report FOLDER`:\n"
            f"  python -m verl.trainer.main_ppo +recipe=NAME YOUR_FLAGS {files} {VALIDATE_ONLY}"
        )
