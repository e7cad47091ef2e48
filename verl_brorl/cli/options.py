"""What subcommands share: the types of their arguments, and the flags of the reward and of the tokenizer."""

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_brorl.errors import UsageError

if TYPE_CHECKING:
    from verl_brorl.text.chat_tokens import ModelOptions

_NEED_MODEL = ("max_prompt_length", "max_response_length", "chat_template", "template_kwargs", "trust_remote_code")


def whole_number(text: str) -> int:
    """Parses an argument as an integer of 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive_number(text: str) -> int:
    """Parses an argument as an integer of 1 or more."""
    if not whole_number(text):
        raise argparse.ArgumentTypeError("expected at least 1")
    return int(text)


def share(text: str) -> float:
    """Parses an argument as a number from 0 to 1."""
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a share from 0 to 1, not {text!r}")
    return float(text)


def seconds(text: str) -> float:
    """Parses an argument as a positive number of seconds."""
    if not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    """Parses an argument as a JSON object."""
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"name": false}'""") from error


def finite_number(text: str) -> float:
    """Parses an argument as a number that is neither infinite nor NaN."""
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"expected a finite number, not {text!r}")
    return float(text)


def add_right_at_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--right-at",
        type=finite_number,
        metavar="SCORE",
        help="in stock verl's dumps, a rollout is right if its acc, or else its score, is at least this (default: 1)",
    )


def add_sandbox_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--sandbox-url", metavar="URL", help="a SandboxFusion service to run programs (default: a sandbox on this node)"
    )


def add_reward_arguments(parser: argparse.ArgumentParser) -> None:
    reward = parser.add_argument_group("scoring")
    reward.add_argument("--require-think-end", action="store_true", help="a response without </think> is wrong")
    reward.add_argument(
        "--reward-kwargs",
        type=json_object,
        metavar="JSON",
        help="""the reward's options, as in training. For your own: '{"scorers": {"*": "my_reward.py:score"}}'""",
    )
    reward.add_argument(
        "--reward-timeout", type=seconds, metavar="SECONDS", help="the limit of one call of a scorer (default: 120)"
    )
    add_sandbox_argument(reward)
    reward.add_argument(
        "--unconfined-code",
        action="store_true",
        help="let verl's scorers, if --reward-kwargs names them, run the model's text outside a sandbox",
    )


def reward_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Validates the reward's flags, and returns them as `reward_kwargs` and, if given, `reward_timeout`."""
    from verl_brorl.rewards import compute_score

    options = dict(args.reward_kwargs or {})
    options |= {"require_think_end": True} if args.require_think_end else {}
    options |= {"sandbox_fusion": {"url": args.sandbox_url}} if args.sandbox_url else {}
    options |= {"unconfined_code": True} if args.unconfined_code else {}
    trial: dict[str, Any] = options | {"require_think_end": True}
    compute_score("", "", "0", **trial)  # refuses a bad option, and scores nothing
    if type(right_at := options.get("right_at", 1)) not in (int, float) or not math.isfinite(right_at):
        raise UsageError(f"right_at in --reward-kwargs must be a number, not {right_at!r}")
    if args.reward_timeout and not options.get("scorers"):
        raise UsageError("--reward-timeout limits the scorers of --reward-kwargs. For our reward, set timeout_s there")
    return {"reward_kwargs": options} | ({"reward_timeout": args.reward_timeout} if args.reward_timeout else {})


def add_template_arguments(group: "argparse._ActionsContainer") -> None:
    group.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja file to use instead of the model's")
    group.add_argument(
        "--template-kwargs",
        type=json_object,
        metavar="JSON",
        help="the chat template's options, as data.apply_chat_template_kwargs",
    )
    group.add_argument("--trust-remote-code", action="store_true", default=None, help="run the model's own code")


def model_options(args: argparse.Namespace) -> "ModelOptions | None":
    """Returns the model's name and its tokenizer's options from the flags, or None without a model."""
    from verl_brorl.text.chat_tokens import ModelOptions

    given = {name: getattr(args, name) for name in _NEED_MODEL if getattr(args, name, None) is not None}
    if args.model is None:
        if given:
            raise UsageError(f"--{next(iter(given)).replace('_', '-')} needs a tokenizer. Add --model")
        return None
    if args.chat_template:
        try:
            given["chat_template"] = args.chat_template.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise UsageError(f"{args.chat_template} is not UTF-8 text. Save it as that") from error
    return ModelOptions(args.model, **given)
