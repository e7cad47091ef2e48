"""What makes two rows the same problem, in training, `prepare`, `check` and `evaluate`.

Run logs and evaluations store these ids, so a change to them needs a migration.
"""

import hashlib
import io
import json
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any, Self

import numpy as np

from verl_brorl.rewards.domains import DOMAINS
from verl_brorl.text.cells import cell

# Two files that differ only in these, or in a domain's `instructions`, share a problem. They are those of `prepare`
# for multiple choice, of verl's GSM8K and MATH scripts, and of DAPO.
_OTHER_INSTRUCTIONS = (
    "Please reason step by step, and put the letter of the right option within \\boxed{}.",
    "Please reason step by step, and put the letters of all right options within one \\boxed{}.",
    'Let\'s think step by step and output the final answer after "####".',
    "Let's think step by step and output the final answer within \\boxed{}.",
    "Solve the following math problem step by step. The last line of your response should be of the form "
    "Answer: $Answer (without quotes) where $Answer is the answer to the problem.",
    'Remember to put your answer on its own line after "Answer:".',
)
_MEDIA = ("image", "video", "audio")
_TOOL_SETTINGS = ("tools_kwargs", "interaction_kwargs")
# An indented line, as in a program, or two lines without letters, as in a grid.
_LAID_OUT = re.compile(r"\n[ \t]+\S|^[^\nA-Za-z]+\n[^\nA-Za-z]+$", re.M)
# The usual spellings of a gold. The reward knows more, but its rules change, and stored ids must not.
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\$|\\(?:left|right)\b|\\[,!;]", ""),
        (r"\s+", " "),
        (r" ?([^\w ]) ?", r"\1"),
        (r"^\\(?:boxed|text)\{(.*)\}$", r"\1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac(?:\{(-?\d+)\}| ?(\d))(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    )
]
_NUMBER = re.compile(r"[+-]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+|\d+/0*[1-9]\d*)", re.ASCII)
_LONGEST_ANSWER = 200  # a longer gold, such as a program's tests, is taken as it is

Chat = Iterable[Mapping[str, Any]]


def problem_id(messages: Chat, row: Mapping[str, Any] | None = None) -> str:
    """Returns a hash that is equal for rows with the same question, system message, media and tools."""
    messages = _as_messages(messages)
    system = _normalised_text(message for message in messages if message["role"] == "system")
    return _hash_problem(messages, row or {}, {"system": system})


def possible_ids(messages: Chat, row: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the row's id with its gold, for data that has its prompt with several golds, and its id without."""
    problem = problem_id(messages, row)
    return f"{problem}:{gold_id(cell(row, 'reward_model.ground_truth'))}", problem


def without_gold(problem: str) -> str:
    """Returns a problem's id without the suffix that tells its golds apart."""
    return problem.partition(":")[0]


def gold_id(gold: Any) -> str:
    """Returns a hash of the gold that is equal for the usual ways of writing one answer."""
    gold = gold.tolist() if hasattr(gold, "tolist") else gold
    if isinstance(gold, list | tuple):
        return gold_id(gold[0]) if len(gold) == 1 else fingerprint(" ".join(map(gold_id, gold)))
    if isinstance(gold, Mapping):
        return fingerprint(json.dumps(given_fields(gold), sort_keys=True, default=content_digest))
    text = str(gold).strip()
    text = next((part for spec in DOMAINS if (part := spec.identifying_part(text)) is not None), text)
    if len(text) <= _LONGEST_ANSWER:
        if not text.isalnum():
            for pattern, plain in _SPELLINGS:
                text = pattern.sub(plain, text).strip()
        text = str(Fraction(text.replace(",", ""))) if _NUMBER.fullmatch(text) else text
    return fingerprint(f"\0{text}")  # unlike any prompt's, since the two are combined by exclusive or


class ProblemIds:
    """A data set's problem ids. A gold enters one only where its prompt has another, as with a hidden answer."""

    def __init__(self, rows: Iterable[tuple[Chat, Mapping[str, Any]]] = ()) -> None:
        first: dict[str, str] = {}
        ids = (possible_ids(*row) for row in rows)
        self.with_several_golds: set[str] = set()
        for with_gold, problem in ids:
            if first.setdefault(problem, with_gold) != with_gold:
                self.with_several_golds.add(problem)

    @classmethod
    def from_dataset(cls, dataset: Any) -> Self:
        """Builds the ids of a verl dataset.

        It opens a row's images, so only rows that may share a prompt are fetched.
        """
        return cls(((row := dataset[index])["raw_prompt"], row) for index in _rows_with_several_golds(dataset))

    def id_for(self, messages: Chat, row: Mapping[str, Any]) -> str:
        """Returns the row's problem id, which includes its gold only if the data has its prompt with several golds."""
        with_gold, problem = possible_ids(messages, row)
        return with_gold if problem in self.with_several_golds else problem


def has_several_golds(prompts: np.ndarray, golds: np.ndarray) -> np.ndarray:
    """Returns a mask of the rows whose prompt also occurs with another gold, given each row's two hashes."""
    order = np.argsort(prompts)
    ordered, golds = prompts[order], golds[order]
    return np.isin(prompts, ordered[1:][(ordered[1:] == ordered[:-1]) & (golds[1:] != golds[:-1])])


def _rows_with_several_golds(dataset: Any) -> Iterator[int]:
    """Yields the indices of rows whose question and media, as the file has them, also occur with another gold."""
    table: Any = getattr(dataset, "dataframe", None)  # a dataset class of the user's may have none
    key, columns = getattr(dataset, "prompt_key", "prompt"), getattr(table, "column_names", ())
    if not {key, "reward_model"} <= set(columns) or len(table) != len(dataset):
        return
    media = [name for name in columns if name != key and any(kind in name.lower() for kind in _MEDIA)]
    prompts, golds = array("Q"), array("Q")
    for batch in table.select_columns([key, "reward_model", *media]).with_format("arrow").iter(256):
        for row in batch.to_pylist():
            text = _normalised_text(message for message in _as_messages(row[key] or ()) if message["role"] != "system")
            text += json.dumps([row[name] for name in media], default=content_digest) if media else ""
            prompts.append(int(fingerprint(text), 16))
            golds.append(int(gold_id(cell(row, "reward_model.ground_truth")), 16))
    yield from np.flatnonzero(has_several_golds(np.asarray(prompts), np.asarray(golds))).tolist()


def question_id(messages: Chat, row: Mapping[str, Any] | None = None) -> str:
    """Returns a problem's id without its system message, for finding what would leak from training into validation."""
    return _hash_problem(_as_messages(messages), row or {}, {})


def question_text(messages: Chat) -> str:
    """Returns the text of all messages but the system's, for a person to read."""
    return "\n".join(_message_text(message) for message in _as_messages(messages) if message["role"] != "system")


def fingerprint(text: str) -> str:
    """Returns an 8-byte hash of the text in hex, so that finding duplicates does not hold the data in memory."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def without_instructions(text: str) -> str:
    """Returns the text without the known sentences that ask for a format of the answer."""
    domains_instructions = [instruction for spec in DOMAINS for instruction in spec.instructions]
    for instruction in (*domains_instructions, *_OTHER_INSTRUCTIONS):
        text = text.replace(instruction, "")
    return text


def has_media(message: Mapping[str, Any]) -> bool:
    """Returns whether the message has an image, a video or a sound."""
    return any(map(_media_kind, _content_parts(message)))


def _as_messages(prompt: Any) -> list[Mapping[str, Any]]:
    """Returns any prompt as a list of chat messages. A dataset class of the user's may give its agent loop anything."""
    return [
        each if isinstance(each, Mapping) and "role" in each else {"role": "user", "content": str(each)}
        for each in ([prompt] if isinstance(prompt, str | Mapping) else prompt)
    ]


def _hash_problem(messages: list[Mapping[str, Any]], row: Mapping[str, Any], others: dict[str, Any]) -> str:
    """Returns a hash of the question's text, its media, the row's tool settings and `others`."""
    text = _normalised_text(message for message in messages if message["role"] != "system")
    for kind in _MEDIA:
        # A file keeps media in a column, under any name. In training, verl has moved them into the messages.
        inline = [part for message in messages for part in _content_parts(message) if _media_kind(part) == kind]
        columns = [name for name in sorted(row) if kind in name.lower() and f"<{kind}>" in text and not inline]
        cells = [row[name] if isinstance(row[name], list | tuple) else [row[name]] for name in columns]
        in_columns = _media_digest(row.get(f"{kind}s")) or _media_digest([item for cell in cells for item in cell])
        others[kind] = _media_digest(inline) or in_columns
    extra_info = row.get("extra_info")
    others |= {name: given_fields(extra_info.get(name)) for name in _TOOL_SETTINGS if isinstance(extra_info, Mapping)}
    if others := {name: value for name, value in others.items() if value}:
        text = json.dumps([text, others], sort_keys=True, default=content_digest)
    return fingerprint(text)


def _content_parts(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the message's content as a list of parts, each a mapping."""
    content = message.get("content")
    parts = content if isinstance(content, Iterable) and not isinstance(content, str | Mapping) else [content]
    return [part if isinstance(part, Mapping) else {"text": part} for part in parts]


def _media_kind(part: Mapping[str, Any]) -> str | None:
    """Returns "image", "video" or "audio" for such a part of a message, and otherwise None."""
    return next((kind for kind in _MEDIA if kind in str(part.get("type"))), None)


def _message_text(message: Mapping[str, Any]) -> str:
    """Returns the message's text, with a placeholder such as <image> for each part that is media."""
    if isinstance(content := message.get("content"), str):
        return content
    return "".join(
        f"<{kind}>" if (kind := _media_kind(part)) else str(part.get("text") or "") for part in _content_parts(message)
    )


def _normalised_text(messages: Chat) -> str:
    """Returns the messages' text without format instructions, and with spacing only where it may carry meaning."""
    texts = map(_message_text, messages)
    lines = [line.rstrip() for line in without_instructions("\n".join(texts)).strip().splitlines() if line.strip()]
    text = "\n".join(lines)
    return text if len(lines) > 2 and _LAID_OUT.search(text) else " ".join(text.split())


def given_fields(value: Any) -> Any:
    """Returns a mapping without its null fields, at any depth. Parquet gives each row the fields of all others."""
    if not isinstance(value, Mapping):
        return value
    return {name: field for name, each in value.items() if (field := given_fields(each)) is not None} or None


def _media_digest(value: Any) -> Any:
    """Returns a digest of media that is the same for an image's bytes, the opened image, and any wrapping of them."""
    if isinstance(value, list | tuple):
        return list(map(_media_digest, value))
    if isinstance(value, Mapping):
        fields = {name: each for name, each in value.items() if each is not None and name != "type"}
        if "bytes" in fields or len(fields) == 1:
            return _media_digest(fields.get("bytes", *list(fields.values())[:1]))
        return {name: _media_digest(each) for name, each in fields.items()}
    if isinstance(value, bytes):
        from PIL import Image

        with suppress(OSError):  # a sound or a video
            return _media_digest(Image.open(io.BytesIO(value)))
    if hasattr(value, "convert"):
        return f"{value.size} {content_digest(value.convert('RGB'))}"
    return None if value is None else content_digest(value)


def content_digest(value: Any) -> str:
    """Returns the SHA-256 of a value. Images, arrays and bytes go by content, since their `str` may hold an address."""
    data = value.tobytes() if hasattr(value, "tobytes") else value if isinstance(value, bytes) else str(value).encode()
    return hashlib.sha256(data).hexdigest()
