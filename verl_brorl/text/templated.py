"""Finds a problem among prompts that a chat template has rendered, as in verl's dumps, without knowing the template."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix

from verl_brorl.text.identity import without_instructions

# A decoded prompt has lost its media, and templates and tokenizers change its spacing.
_LOST = re.compile(r"\s+|<(?:image|video|audio)>")
_USERS_TURN = re.compile(r"(?i)user\W*$")
_UP_TO_THE_USER = re.compile(r"(?s)\A.*?(?:user\n|<.User.>)")
_MODELS_HEADER = re.compile(r"(?:assistant\n|\nmodel\n|<.Assistant.>)\s*(?:</?think>\s*)*\Z")
_LONGEST_HEADER = 40


def extract_user_turn(prompt: str) -> str:
    """Returns a rendered prompt without the system message and the roles' names, where it shows them plainly."""
    return _MODELS_HEADER.sub("", _UP_TO_THE_USER.sub("", prompt, 1))


def _normalise(text: str) -> str:
    """Returns the text for comparison: in NFKC, without white space, media placeholders or answer instructions."""
    return _LOST.sub("", unicodedata.normalize("NFKC", without_instructions(text)))


class TemplatedPrompts:
    """A question matches a prompt only if nothing but the template and the other messages stands around it."""

    def __init__(self, prompts: Iterable[tuple[str, str]]) -> None:
        """Takes each problem's id, which ends in a colon and its gold's, and its rendered text."""
        # Backwards, since every prompt ends in its question and then the same header of the model's turn.
        self._backwards = sorted((_normalise(text)[::-1], problem) for problem, text in prompts)
        self._ending = commonprefix([text for text, _ in self._backwards])  # noqa: RUF071
        self._start = len(commonprefix([text[::-1] for text, _ in self._backwards]))  # noqa: RUF071

    def find(self, messages: Sequence[str], gold: str | None = None) -> str | None:
        """Returns the id of the only prompt with these messages. The gold's id decides among several."""
        *earlier, question = map(_normalise, messages)
        found = {
            problem
            for before, problem in self._prompts_ending_in(question)
            if all(text in before for text in earlier) and self._question_starts_a_turn(before, question, earlier)
        }
        if len(found) > 1:
            found = {problem for problem in found if problem.endswith(f":{gold}")}
        return found.pop() if len(found) == 1 else None

    def _prompts_ending_in(self, question: str) -> Iterator[tuple[str, str]]:
        """Yields what stands before the question in each prompt that ends in it, with that prompt's id."""
        backwards = question[::-1]
        for length in range(len(self._ending) + 1 if question else 0):
            if not (backwards.startswith(rest := self._ending[length:]) or rest.startswith(backwards)):
                continue
            tail = self._ending[:length] + backwards
            for place in range(bisect_left(self._backwards, (tail,)), len(self._backwards)):
                text, problem = self._backwards[place]
                if not text.startswith(tail):
                    break
                yield text[len(tail) :][::-1], problem

    def _question_starts_a_turn(self, before: str, question: str, earlier: Sequence[str]) -> bool:
        """Says whether the question starts its turn: the template or an earlier message ends right `before` it."""
        if earlier and before.endswith(earlier[-1]):
            return True
        is_template = len(before) <= self._start and not (before[-1:].isdigit() and question[0].isdigit())
        return is_template or bool(_USERS_TURN.search(before[-_LONGEST_HEADER:]))
