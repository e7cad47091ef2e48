"""What a reward call takes and gives: a rollout as verl's reward managers read it, and a reward or a fault."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from verl.protocol import DataProto

from verl_brorl.rewards.extras import is_finite, to_json_types
from verl_brorl.rewards.spec import is_right


@dataclass
class Turn:
    """One output of a rollout, as a reward manager needs it."""

    prompt_ids: np.ndarray
    response_ids: np.ndarray
    num_turns: int
    extra_fields: dict[str, Any]


class LastOutput:
    """The little of a `DataProto` that verl's default manager reads. A real one costs as much as the rest of a call."""

    def __init__(self, prompt: dict[str, Any], turns: list[Turn]) -> None:
        response = turns[-1].response_ids
        self.batch = {"responses": response, "attention_mask": np.ones_like(response)}
        self.non_tensor_batch = {name: values[-1] for name, values in _non_tensor_columns(prompt, turns).items()}

    def __getitem__(self, last_row: int | slice) -> Self:
        return self


def all_outputs(prompt: dict[str, Any], turns: list[Turn]) -> DataProto:
    """Returns a rollout's turns as the `DataProto` that verl's own worker would send to a reward manager."""
    prompts = [torch.tensor(turn.prompt_ids) for turn in turns]
    responses = [torch.tensor(turn.response_ids) for turn in turns]
    sequences = [torch.cat(pair) for pair in zip(prompts, responses, strict=True)]
    tensors = {"prompts": prompts, "responses": responses, "input_ids": sequences}
    tensors["position_ids"] = [torch.arange(len(sequence)) for sequence in sequences]
    padded = {name: pad_sequence(values, batch_first=True) for name, values in tensors.items()}
    # Reward managers read a response's length from the mask's last columns.
    padded["attention_mask"] = torch.cat([_padding_mask(prompts), _padding_mask(responses)], dim=1)
    columns = {
        name: np.fromiter(values, object, len(turns)) for name, values in _non_tensor_columns(prompt, turns).items()
    }
    return DataProto(batch=TensorDict(padded, batch_size=len(turns)), non_tensor_batch=columns)


def _non_tensor_columns(prompt: dict[str, Any], turns: list[Turn]) -> dict[str, list[Any]]:
    """Returns the `non_tensor_batch` of a rollout, with one entry for each turn."""
    # Reward managers write into extra_info, so each call needs its own.
    columns = {name: [dict(value) if type(value) is dict else value] * len(turns) for name, value in prompt.items()}
    return columns | {
        "tool_extra_fields": [turn.extra_fields for turn in turns],
        "__num_turns__": [turn.num_turns for turn in turns],
        "prompt_len": [len(turn.prompt_ids) for turn in turns],
        "response_len": [len(turn.response_ids) for turn in turns],
    }


def _padding_mask(sequences: list[torch.Tensor]) -> torch.Tensor:
    """Returns the right-padded attention mask of the sequences."""
    return pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True)


@dataclass
class Reward:
    score: float
    info: dict[str, Any]
    is_right: bool

    def unfinished(self, blank: "Reward | None", names: Iterable[str]) -> "Reward":
        """Returns this reward as a wrong one, with its score and the named extras capped at those of `blank`.

        0 would not do: it beats a wrong answer's -1, and falls below a floor of 0.1. It is the last resort.
        """
        limits = {"score": 0.0} if blank is None else blank.info | {"score": blank.score}
        lowered = {
            name: min(value, limit if is_finite(limit := limits.get(name)) else 0.0)  # type: ignore[type-var]
            for name in names
            if is_finite(value := self.info.get(name))
        }
        return Reward(min(self.score, limits["score"]), self.info | lowered, is_right=False)


@dataclass
class Fault:
    kind: str
    cause: str
    has_raised: bool = False  # then another call may succeed


def checked_reward(score: Any, info: Any, right_at: float = 1.0) -> Reward | Fault:
    """Returns a reward function's result as a `Reward`, or a `Fault` if its score or `acc` is no finite number.

    Only those two decide what is learnt, so no other extra can cost the row.
    """
    if not isinstance(info, Mapping):
        return Fault("reward_error", f"reward_extra_info must be a dict, not a {type(info).__name__}")
    score, info = to_json_types(score), {str(to_json_types(name)): to_json_types(value) for name, value in info.items()}
    if "acc" in info and info["acc"] is None:  # verl reads None as absent
        del info["acc"]
    fault = number_fault("score", score) or number_fault("acc", info.get("acc", 0))
    return fault or Reward(float(score), info, is_right(score, info.get("acc"), right_at))


def number_fault(name: str, value: Any) -> Fault | None:
    """Returns a `Fault` unless the value is a number that is finite in float32, in which rewards are stored."""
    if is_finite(value):
        return None
    if isinstance(value, int | float):
        return Fault("reward_not_finite", f"the reward function returned {name}={value}")
    return Fault("reward_error", f"the reward function returned {name}={value!r:.80}, which is not a number")
