"""Multiple choice: the options go into the prompt under letters, and the gold becomes a letter."""

import random
import re
from string import ascii_uppercase as LETTERS
from typing import Any, Literal, get_args

from verl_brorl.data.cells import decoded
from verl_brorl.data.layout import WRONG_OPTION, column_key, is_blank
from verl_brorl.data.records import Record
from verl_brorl.errors import UsageError

Reading = Literal["from-0", "text", "from-1"]

MAX_OPTIONS = 10  # the reward knows the letters A to J
_ROWS_THAT_WOULD_SHOW_A_0 = 30
_KEYS = (("label", ("label", "key", "letter", "id")), ("text", ("text", "content", "value", "option")))
_LETTER = re.compile(r"\W*(?:\\text\w*\{)?\(?([A-J])\W*")
_LETTERS = re.compile(r"\(?[A-Ja-j]\)?\.?|[A-J](?:[, ]*[A-J])+")


def lacks_options(prompt: str, gold: Any) -> bool:
    """Whether the gold is a letter that the prompt offers nowhere."""
    if not (letter := _LETTER.fullmatch(str(gold)[:30])):
        return False
    offered = {(upper or lower).upper() for upper, lower in re.findall(r"\b([A-J])\b|\b([a-j]) ?[).]", prompt)}
    return not {"A", "B", letter[1]} <= offered


class Choices:
    """Reads one source's options. A number as the gold must mean the same in all of its rows."""

    def __init__(self, reading: Reading | None, seed: int) -> None:
        self._chosen, self._seed = reading, seed
        self._fits_every_row = set(get_args(Reading))
        self.readings: dict[Reading, int] = {}
        self.shuffled = False

    def read(self, cells: Record, golds: list[str], question: str) -> tuple[str, list[str]]:
        """The lines of options to add to the question, and the right letters: none if the row is unsound."""
        if all(map(WRONG_OPTION.fullmatch, cells)):
            options = [*golds[:1], *(str(cell).strip() for cell in cells.values() if not is_blank(cell))]
            order = random.Random(f"{self._seed} {question}").sample(range(len(options)), len(options))
            self.shuffled = True
            return _lines([options[i] for i in order]), [LETTERS[order.index(0)]] if golds else []
        labels, options = _options(next(iter(cells.values())) if len(cells) == 1 else list(cells.values()))
        lines = _lines(options)
        letters = [self._letters(gold, labels, options) for gold in golds]
        shown = not lacks_options(question, "B") and all(option in question for option in options)
        return "" if shown else lines, sorted("".join(letters)) if all(letters + options) else []

    def _letters(self, gold: str, labels: list[str], options: list[str]) -> str:
        if gold in labels and not self._chosen:
            return LETTERS[labels.index(gold)]
        if _LETTERS.fullmatch(gold) and not (gold in options and (self._chosen == "text" or len(gold) > 1)):
            letters = "".join(re.findall("[A-J]", gold.upper()))
            return letters if max(letters) <= LETTERS[len(options) - 1] else ""
        number = int(match[1]) if (match := re.fullmatch(r"(\d\d?)(?:\.0)?", gold)) else -1
        text = options.index(gold) if gold in options else -1
        places: dict[Reading, int] = {"from-0": number, "text": text, "from-1": number - 1}
        fits = [name for name, at in places.items() if 0 <= at < len(options) and self._chosen in (None, name)]
        if not fits:
            return ""
        self._fits_every_row &= set(fits)
        self.readings[fits[0]] = self.readings.get(fits[0], 0) + 1
        return LETTERS[places[fits[0]]]

    def require_one_reading(self) -> None:
        from_0 = self.readings.get("from-0", 0)
        rivals = {"text", "from-1"} if from_0 >= _ROWS_THAT_WOULD_SHOW_A_0 else {"text"}
        if not self._chosen and (len(self.readings) > 1 or (from_0 and self._fits_every_row & rivals)):
            raise UsageError(
                "the golds could count the options from 0, count them from 1, or be an option's text. "
                "Say which with --choice-gold from-0, from-1 or text"
            )


def _lines(options: list[str]) -> str:
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise UsageError(
            f"a question needs 2 to {MAX_OPTIONS} options, but {len(options)} were found. Write them as a JSON list, "
            "name their column with --choices-column, or ignore it with --choices-column ''"
        )
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def _options(cell: Any) -> tuple[list[str], list[str]]:
    """The source's own labels, if it has any, and the texts without them."""
    cell = decoded(cell, any_json=True)
    if isinstance(cell, list) and all(isinstance(item, dict) for item in cell):
        # Parquet gives each object the keys of all others, as nulls.
        items = [{column_key(name): each for name, each in item.items() if each is not None} for item in cell]
        if all(len(item) == 1 for item in items) and len({name for item in items for name in item}) > 1:
            items = [{"label": name, "text": each} for item in items for name, each in item.items()]
        cell = {part: [next((item[n] for n in names if n in item), None) for item in items] for part, names in _KEYS}
    labels: list[Any] = []
    if isinstance(cell, dict):
        fields = {column_key(name): value for name, value in cell.items() if not is_blank(value)}
        is_arc = isinstance(fields.get("text"), list)
        labels, cell = (fields.get("label") or [], fields["text"]) if is_arc else (list(fields), list(fields.values()))
    if not isinstance(cell, list):
        return [], _cut_at_letters(str(cell))
    if any(isinstance(item, list | dict) for item in cell):
        raise UsageError("an option must be text or a number. Name their column with --choices-column")
    options = ["" if is_blank(item) else str(item).strip() for item in cell]
    while options and not options[-1]:  # this question has fewer than others
        options.pop()
    marks = [re.match(_mark(letter), option) for letter, option in zip(LETTERS, options, strict=False)]
    if all(marks):
        options = [option[mark.end() :] for option, mark in zip(options, marks, strict=False) if mark]
    return [str(label).upper() for label in labels], options


def _mark(letter: str) -> str:
    return rf"(?i:\(?{letter} ?\)|{letter}[.:](?=\s))\s*"


def _cut_at_letters(text: str) -> list[str]:
    """`A) 3 B) 4` in one cell. The first label shows how the others are written."""
    options = []
    if first := re.match(_mark("A"), text := text.strip()):
        options = [text[first.end() :]]
        for letter in LETTERS[1:]:
            mark = first[0].strip().replace("A", letter).replace("a", letter.lower())
            if len(halves := re.split(rf"(?<=\s){re.escape(mark)}", options[-1], maxsplit=1)) == 1:
                break
            options[-1:] = halves[0].strip().rstrip(",; "), halves[1].strip()
    return options
