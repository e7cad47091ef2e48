"""From what a source gives as its answer, in a cell or as one of several options, to a gold."""

import random
import re
from string import ascii_uppercase as LETTERS
from typing import Any, Literal, get_args

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.prepare.layout import WRONG_OPTION, column_key
from verl_brorl.rewards import extract_answer
from verl_brorl.rewards.domains import DEFAULT_DOMAIN
from verl_brorl.rewards.spec import RewardSpec, read_golds
from verl_brorl.text.cells import as_list, is_blank, parse_cell

# One answer, or a list of alternatives.
Gold = str | list[str]

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!)")
_ANSWER_MARK = re.compile(r"####|\\boxed|\banswer\s*:", re.IGNORECASE)
# The last line of a solution, as GSM8K's models and people write it.
_LAST_LINE = re.compile(r"\n[ \t*]*(?:A|Ans|Result|Final(?: result)?|Solution)[ *]*[:=][ *]*(\S.{0,80}?)[\s*]*\Z", re.I)
_SAYS_ANSWER = re.compile(r"(?:[.,] |\n)[\w ]{0,30}\banswer is\b", re.I)  # after some work
_SEVERAL_WORDS = re.compile(r"(?:(?<![\\\w])[^\W\d_]{2,}\b.*?){3}", re.S)
_COMMA_NUMBER = re.compile(r"[-+]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][-+]?\d+)?\s?%?")
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DATE = re.compile(rf"\d\d?-{_MONTH}(-\d\d)?|{_MONTH}-\d\d")
_SPREADSHEET_TEXT = re.compile(r'="([^"]*)"|\'([-+=.\d][^\']*)')

Reading = Literal["from-0", "text", "from-1"]

MAX_OPTIONS = 10  # the reward knows the letters A to J
_ROWS_THAT_WOULD_SHOW_A_0 = 30
_KEYS = (("label", ("label", "key", "letter", "id")), ("text", ("text", "content", "value", "option")))
_LETTER = re.compile(r"\W*(?:\\text\w*\{)?\(?([A-J])\W*")
_LETTERS = re.compile(r"\(?[A-Ja-j]\)?\.?|\(?[A-J]\)?(?:(?:[,;&/\u3001\uff0c ]|and)*\(?[A-J]\)?)+")


# What spreadsheets and worked solutions do to an answer, undone before it becomes a gold.


def typed_answers(cell: Any) -> list[str]:
    """Returns the cell's answers as text, without a spreadsheet's quoting. Raises `UsageError` for nested values."""
    items = [item for item in as_list(cell) if not is_blank(item)]
    if len(texts := read_golds(items)) < len(items):
        raise UsageError(
            f"a gold must be text, a number or a list of them, not {str(cell)[:60]}. "
            "Name the right column with --gold-column; a dot leads into a nested field"
        )
    # ="025" and '025 are how people stop a spreadsheet from changing a number.
    return [guard[1] or guard[2] or "" if (guard := _SPREADSHEET_TEXT.fullmatch(text)) else text for text in texts]


def gold_defect(gold: Any, spec: RewardSpec) -> str | None:
    """Returns why no response can earn this gold, as far as is seen without parsing it, or None."""
    if isinstance(gold, str) and _SPREADSHEET_ERROR.fullmatch(gold):
        return "a spreadsheet's error code"
    # Excel turns the fraction 1/2 into 2-Jan or 1-Feb, by country, so it cannot be recovered.
    if isinstance(gold, str) and _SPREADSHEET_DATE.fullmatch(gold):
        return "a date, as spreadsheets make of fractions"
    return spec.gold_problem(gold, False)


def marked_answer(text: str) -> str | None:
    """Returns the final answer of a worked solution, or None if `text` marks none, as a bare gold does not."""
    if _ANSWER_MARK.search(text):
        return extract_answer(text)
    if (last := _LAST_LINE.search(text)) and not re.search(r"(?m)^\W*B\W*[:=]", text):  # or else A is one of several
        return last[1].removesuffix(".")
    said = extract_answer(text) if _SAYS_ANSWER.search(text) else None
    return said and said.removesuffix(".")


def is_unmarked_solution(gold: str, spec: RewardSpec) -> bool:
    """Returns whether the gold is prose with steps and no marked answer, which only a copy of it would match."""
    has_steps = "=" in gold and (">>" in gold or re.search(r"\n|\w\. |\.\Z", gold)) and _SEVERAL_WORDS.search(gold)
    return bool(has_steps and spec.gold_problem(gold, True))


def describes_check(cell: Any, prompt: str) -> bool:
    """Returns whether a gold holds objects whose keys the prompt never mentions, as constraints and rubrics do."""
    value = parse_cell(cell, any_json=True, refuse=False)
    items = [parse_cell(each, any_json=True, refuse=False) for each in value] if isinstance(value, list) else [value]
    keys = [key for item in items if isinstance(item, dict) for key in item]
    return any(isinstance(key, str) and len(key) > 3 and key.isidentifier() and key not in prompt for key in keys)


def states_gold(cell: Any, gold: str) -> bool:
    """Returns whether a cell, as an answer or a worked solution, states this gold."""
    text = join_parts(read_golds(cell))
    return DEFAULT_DOMAIN.accepts(f"\\boxed{{{marked_answer(text) or _without_dollars(text)}}}", gold)


def shows_work(solution: str, final: str) -> bool:
    """Returns whether the solution holds more than its marked final answer."""
    return sum(map(str.isalnum, _ANSWER_MARK.sub("", solution))) > sum(map(str.isalnum, final))


def has_comma_number(gold: str) -> bool:
    """Returns whether the gold is a number whose comma could be a decimal mark, such as 2,5."""
    return _COMMA_NUMBER.fullmatch(gold) is not None


class Commas:
    """Watches one source's golds for those such as 2,5, which the reward reads as two numbers."""

    def __init__(self, separator: str) -> None:
        self._separator = separator  # of a CSV file, or none
        self._doubtful = ""
        self._has_other_sign = False

    def observe(self, gold: str) -> bool:
        """Records one of the source's golds, and returns whether it may have a decimal comma."""
        if not has_comma_number(gold):
            self._has_other_sign |= bool(re.search(r"\d\.\d|,", gold))  # of decimal points, or of lists
            return False
        if self._separator == ";":  # spreadsheets use it where the comma is the decimal mark
            raise self._ambiguity_error(gold, "a file with semicolons")
        if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", gold):  # thousands
            return False
        if self._separator or re.search(r"^\W?0,\d\d|,0\d|[.%\s]", gold):
            self._doubtful = self._doubtful or gold
        return True

    def require_one_reading(self) -> None:
        """Raises `UsageError` if a gold may have a decimal comma, and no other gold has a decimal point or a list."""
        if self._doubtful and not self._has_other_sign:
            raise self._ambiguity_error(self._doubtful, "a source with no decimal points")

    def _ambiguity_error(self, gold: str, where: str) -> UsageError:
        """Returns the error that asks the user to say how the gold's comma is read."""
        return UsageError(
            f"in {where}, the gold {gold} may have a decimal comma. Pass --gold-comma decimal "
            f"to read it as {with_decimal_point(gold)}, or --gold-comma keep to leave golds as typed"
        )


def with_decimal_point(gold: str) -> str:
    """Returns a number with a decimal comma rewritten with a point, and any other gold as it is."""
    return re.sub(r"[.\s]", "", gold).replace(",", ".") if has_comma_number(gold) else gold


def join_parts(parts: list[str]) -> str:
    """Joins the parts into one gold that needs them all.

    The reward reads a list as alternatives, and would pay for any one part.
    """
    return ", ".join(_without_dollars(part) for part in parts)


def are_spellings(golds: list[str], spec: RewardSpec) -> bool:
    """Returns whether the golds write one answer in different ways, such as 0.5 and 1/2.

    A repeat, as in 2, 2, is two parts.
    """
    return len(set(golds)) == len(golds) and all(
        spec.accepts(f"\\boxed{{{_without_dollars(other)}}}", golds[0]) for other in golds[1:]
    )


def _without_dollars(part: str) -> str:
    """Returns the text without the dollar signs that enclose it as LaTeX."""
    inner = part.strip("$")
    return inner.strip() if part.startswith("$") and part.endswith("$") and "$" not in inner else part


# Multiple choice: the options go into the prompt under letters, and the gold becomes a letter.


def lacks_options(prompt: str, gold: Any) -> bool:
    """Returns whether the gold is an option's letter that the prompt offers nowhere."""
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
        """Returns the lines of options to add to the question, and the right letters, or none if the row is unsound."""
        if all(map(WRONG_OPTION.fullmatch, cells)):
            options = [*golds[:1], *(str(cell).strip() for cell in cells.values() if not is_blank(cell))]
            order = random.Random(f"{self._seed} {question}").sample(range(len(options)), len(options))
            self.shuffled = True
            return _format_options([options[i] for i in order]), [LETTERS[order.index(0)]] if golds else []
        labels, options = _parse_options(next(iter(cells.values())) if len(cells) == 1 else list(cells.values()))
        lines = _format_options(options)
        letters = [self._gold_as_letters(gold, labels, options) for gold in golds]
        shown = not lacks_options(question, "B") and all(option in question for option in options)
        return "" if shown else lines, sorted("".join(letters)) if all(letters + options) else []

    def _gold_as_letters(self, gold: str, labels: list[str], options: list[str]) -> str:
        """Returns the letters of the options that a gold names by label, letter, number or text, or "" for none."""
        if gold in labels and not self._chosen:
            return LETTERS[labels.index(gold)]
        if _LETTERS.fullmatch(gold) and not (gold in options and (self._chosen == "text" or len(gold) > 1)):
            letters = "".join(re.findall("[A-J]", gold.replace("and", "").upper()))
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
        """Raises `UsageError` if the golds could as well count from 0, count from 1 or be an option's text."""
        from_0 = self.readings.get("from-0", 0)
        rivals = {"text", "from-1"} if from_0 >= _ROWS_THAT_WOULD_SHOW_A_0 else {"text"}
        if not self._chosen and (len(self.readings) > 1 or (from_0 and self._fits_every_row & rivals)):
            raise UsageError(
                "the golds could count the options from 0, count them from 1, or be an option's text. "
                "Say which with --choice-gold from-0, from-1 or text"
            )


def _format_options(options: list[str]) -> str:
    """Returns the options as lettered lines. Raises `UsageError` if they are too few or too many."""
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise UsageError(
            f"a question needs 2 to {MAX_OPTIONS} options, but {len(options)} were found. Write them as a JSON list, "
            "name their column with --choices-column, or ignore it with --choices-column ''"
        )
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def _parse_options(cell: Any) -> tuple[list[str], list[str]]:
    """Returns the source's own labels of a cell's options, if it has any, and the options' texts without them."""
    cell = parse_cell(cell, any_json=True)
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
        return [], _split_inline_options(str(cell))
    if any(isinstance(item, list | dict) for item in cell):
        raise UsageError("an option must be text or a number. Name their column with --choices-column")
    options = ["" if is_blank(item) else str(item).strip() for item in cell]
    while options and not options[-1]:  # this question has fewer than others
        options.pop()
    marks = [re.match(_label_pattern(letter), option) for letter, option in zip(LETTERS, options, strict=False)]
    if all(marks):
        options = [option[mark.end() :] for option, mark in zip(options, marks, strict=False) if mark]
    return [str(label).upper() for label in labels], options


def _label_pattern(letter: str) -> str:
    """Returns a regular expression for an option's label with this letter, such as `(A)` or `A.`."""
    return rf"(?i:\(?{letter} ?\)|{letter}[.:](?=\s))\s*"


def _split_inline_options(text: str) -> list[str]:
    """Splits text such as `A) 3 B) 4` into its options. The first label shows how the others are written."""
    options = []
    if first := re.match(_label_pattern("A"), text := text.strip()):
        options = [text[first.end() :]]
        for letter in LETTERS[1:]:
            mark = first[0].strip().replace("A", letter).replace("a", letter.lower())
            if len(halves := re.split(rf"(?<=\s){re.escape(mark)}", options[-1], maxsplit=1)) == 1:
                break
            options[-1:] = halves[0].strip().rstrip(",; "), halves[1].strip()
    return options
