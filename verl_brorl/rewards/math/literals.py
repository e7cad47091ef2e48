"""What is compared as text or as exact numbers: labels, words, times, units. The parser would read it as arithmetic."""

import re
from collections.abc import Callable

from verl_brorl.rewards.math.extraction import HEDGE
from verl_brorl.rewards.math.notation import exact_value, tolerance
from verl_brorl.rewards.math.units import Quantity, split_unit, units_agree

_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|\[([A-J])\]|([A-Ja-dfghj])\)?)")
_LABELLED = re.compile(
    r"(?:(?i:option|choice) )?(?:\( ?([A-J]) ?\)[.:]?|"
    r"([A-J])(?:\)|[.:] | - (?=[a-z]+ [a-z]{3})|,? (?=because |since ))) ?([^\s,;].*)"
)
_SECOND_THOUGHT = re.compile(
    r"\([A-J]\)|(?<![\w(])[A-J][).:]|(?:^|,|\bor) ?[A-HJ](?:$|,| or| and)|^(?:is|or|and|wrong|incorrect)\b"
    r"|^(?:\W|\\[a-z]+|[A-J](?![a-z]))*[A-HJ]\W*$|(?:^|\s)(?:[/|+]|\\?&) ?[A-J]\b"  # further letters, however joined
    rf"|^(?:because|since) .*(?:{HEDGE.pattern})"
)
_LETTERS = re.compile(r"[A-J](?:(?:, ?| and | )?[A-J])+")
_YES_OR_NO = re.compile(
    r"(yes|no|true|false)(?: ?[,.:;] ?(?!(?:no|not|but)\b|.*\b(?:yes|true|false|if|unless)\b)"
    r"([a-z]{2,}(?:[ ,'-]+[a-z]+)+|(?:because|since|for example) .+))?",
    re.I,
)
_FOR_ALL = re.compile(
    r",? ?\(?(?:for (?:all|every|any)|\\forall) ?(?:(?:positive|real|natural|numbers?|integers?) )*[a-z](?:, ?[a-z])?"
    r"(?: ?\\in ?\\mathbb\{[A-Z]\}(?:[\^_]\{?[+*]\}?)?| ?(?:>|\\ge) ?[01])?\)?$"
)
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-]+[^\W\d_]+)*|[^\W\d_](?:[ '-]+[^\W\d_]{2,})+|[A-Z]")
_NO_VOWEL = re.compile(r"[b-df-hj-np-tv-z]{2}|[b-df-hj-np-tv-xz]{3,4}|[w-z]{3,4}")
_CLOCK = re.compile(r"([01]?\d|2[0-4]) ?: ?([0-5]\d)")
# A date, a span or a score. Nobody means the difference or the quotient.
_CHAIN = re.compile(r"[\d.]+(?: ?--? ?[\d.]+)+|\d+(?:/\d+){2,}")
_CASE_COUNTS = re.compile(r"[a-z][A-Z]|^(?i:(?:([a-z])\1)+|(?!no)[a-z]{2})$")  # as in genotypes and chemical symbols
_STRING = r"""(?<!\w)(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)")(?!\w)"""
_QUOTED = re.compile(rf"(?=.*['\"])(?:{_STRING}|[\s\d\[\](){{}},:.-]|True|False|None)++")
_WRAPPER = re.compile(r"^[$`\s]+|[$`.\s]+$|\\text(?:tt)?\{([^{}]*)\}|\\(?=[{}_ ])")
_IN_BASE = re.compile(r"\(?(-?(?=[A-F]*\d)[\dA-F.]+)\)?_\{ ?(\w+) ?\}")
# What the parser is known to read without loss. It drops primes, dots and an index on a number, to name a few.
_COMMANDS = (
    "frac|sqrt|cdot|div|binom|infty|unit|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|[lr](?:floor|ceil)|max|min|gcd"
    "|sum|prod|int|lim|to|vec|hat|bar|overline|overrightarrow|hbar|ell|(?i:alpha|beta|gamma|delta|zeta|eta|kappa|lambda"
    "|mu|nu|xi|tau|chi|psi|omega|(?:var)?(?:epsilon|theta|pi|rho|sigma|phi))"
)
_READABLE = re.compile(
    rf"(?:\\(?:{_COMMANDS})(?![a-zA-Z])|\\(?:begin|end)\{{[pb]matrix\}}|\\\\|(?<=[^\W\d])_\{{[^{{}}]*\}}|(?<=[^\W\d])_"
    r"|(?<=sqrt)\[|\[(?=[^\]]*(?:\(|\\binom))|(?<![^\W\d])[^\W\d_]{1,3}(?![^\W\d_]|\d)|[\d +\-/^{}()\].,:!|&%°])++"
)
_MISREAD = re.compile(r":.*:|\.\.|!!|\d \d|\^\{-1\} ?\((?<!n\^\{-1\}\()(?<!s\^\{-1\}\()|[\u2e80-\U0010ffff]")

Algebra = Callable[[str, str], bool | None]


def is_words(text: str) -> bool:
    """Returns whether the text is words, and not a product of variables: `no` is a word, and `xy` a product."""
    return bool(_WORDS.fullmatch(text)) and not _NO_VOWEL.fullmatch(text)


def is_literal(text: str) -> bool:
    """Returns whether a gold can be compared without the parser, as a number, word, option letter or time can."""
    patterns = (_CHOICE, _CLOCK, _IN_BASE, _CHAIN, re.compile(r"[\d :]+|\\emptyset"))
    return is_words(text) or any(p.fullmatch(text) for p in patterns) or exact_value(text) is not None


def is_opaque(text: str) -> bool:
    """Returns whether the parser would misread the text, so that only the same text can equal it."""
    prose = re.fullmatch(r"[\w ]+", text) and any(len(word) > 2 and is_words(word) for word in text.split())
    return bool(prose or _MISREAD.search(text) or _CHAIN.fullmatch(text) or not _READABLE.fullmatch(text))


def is_quoted(gold: str) -> bool:
    """Returns whether the gold is a quoted string, or a list or dict with strings, as a program would print it."""
    return gold[:1] in "'\"[({" and bool(_QUOTED.fullmatch(gold))


def same_strings(gold: str, answer: str) -> bool:
    """Returns whether the answer has the same quoted strings as the gold, character for character.

    The kind of quotation mark does not count, and a single string may go without.
    """

    def pieces(text: str) -> list[str]:
        tokens = re.finditer(rf"{_STRING}|\S", text)
        return [token[0] if token.lastindex is None else f"'{token[token.lastindex]}" for token in tokens]

    answer = _WRAPPER.sub(r"\1", answer)
    return pieces(gold) in (pieces(answer), [f"'{answer}"])


def same_text(gold: str, answer: str) -> bool:
    """Returns whether the two are equal apart from spaces. A space between digits counts."""
    return re.sub(r"(?<!\d) | (?!\d)", "", gold) == re.sub(r"(?<!\d) | (?!\d)", "", answer)


def without_labels(gold: str, answer: str) -> tuple[str, str]:
    """Returns what is left to compare of a gold and an answer such as `(C) 12`, `No, it cannot` or `3x for all x`.

    One side may omit the label or the text.
    """
    ends = [_FOR_ALL.search(text) for text in (gold, answer)]
    if not (ends[0] and ends[1]) or same_text(ends[0][0], ends[1][0]):
        gold, answer = _FOR_ALL.sub("", gold) or gold, _FOR_ALL.sub("", answer) or answer
    if _LETTERS.fullmatch(gold) and _LETTERS.fullmatch(answer) and (gold.isalpha() or answer.isalpha()):
        return re.sub("[^A-J]", "", gold), re.sub("[^A-J]", "", answer)  # several options, with and without commas
    (gold_label, gold_rest), (label, rest) = _split_label(gold), _split_label(answer)
    if gold_label and label and not (gold_label == label and gold_rest and rest):
        return gold_label, label
    return gold_rest or gold, rest or answer


def _split_label(text: str) -> tuple[str, str]:
    """Splits the text into its option letter or yes/no, which may be "", and the rest."""
    if match := _CHOICE.fullmatch(text):
        return (match[1] or match[2] or match[3]).upper(), ""
    if (match := _LABELLED.fullmatch(text)) and not _SECOND_THOUGHT.search(match[3]):
        return match[1] or match[2], match[3]
    if (match := _YES_OR_NO.fullmatch(text)) and not HEDGE.search(text.replace("is possible", "")):
        return match[1].lower(), match[2] or ""
    return "", text


def compare_values(gold_text: str, answer_text: str, algebra: Algebra) -> bool | None:
    """Returns whether two single values, with their units, are equal.

    `algebra` decides what text and arithmetic cannot, and may return None for unknown.
    """
    gold = split_unit(gold_text)
    answer = split_unit(answer_text, letters_are_units=exact_value(gold.value) is not None)
    for angle, other in ((gold, answer), (answer, gold)):
        if angle.unit == "°" and other.unit in ("", "rad") and r"\pi" in other.value and r"\pi" not in angle.value:
            return algebra(rf"\frac{{{angle.value}}}{{180}} \cdot \pi", other.value)
    if not units_agree(gold.unit, answer.unit):
        return False
    equal = _compare_without_units(gold.value, answer.value, algebra)
    if not equal and {gold.unit, answer.unit} == {"%", ""}:
        # "What percent?" has the gold 25, and "what chance?" the gold 0.25. Both are answered by 25%.
        return _compare_without_units(_percent_as_fraction(gold), _percent_as_fraction(answer), algebra) or equal
    return equal


def _compare_without_units(gold: str, answer: str, algebra: Algebra) -> bool | None:
    """Returns whether two values are equal as text, numbers, words, times or digits in a base, or else by `algebra`."""
    if same_text(gold, answer):
        return True
    if (gold_value := exact_value(gold)) is not None and (value := exact_value(answer)) is not None:
        return gold_value == value or abs(gold_value - value) < tolerance(gold, answer)
    if is_words(gold) and is_words(answer):
        return _casefolded_words(gold) == _casefolded_words(answer) and not (
            _CASE_COUNTS.search(gold) or _CASE_COUNTS.search(answer)
        )
    if _CHAIN.fullmatch(gold):
        return _normalise_chain(gold) == _normalise_chain(answer)
    if (gold_time := _CLOCK.fullmatch(gold)) and (":" in answer or gold_time[2][0] == "0"):
        return same_text(gold.lstrip("0"), answer.lstrip("0"))
    gold_digits, digits = _IN_BASE.fullmatch(gold), _IN_BASE.fullmatch(answer)
    if gold_digits and digits:
        return gold_digits.groups() == digits.groups()
    if gold_digits or digits:  # the question names the base, so either side may leave it out
        return (gold_digits[1] if gold_digits else gold) == (digits[1] if digits else answer)
    if is_opaque(gold) or is_opaque(answer) or (is_words(answer) and gold_value is not None):
        return False
    return algebra(gold, answer)


def _normalise_chain(chain: str) -> str:
    """Returns a date, span or score without leading zeros, spaces and doubled dashes."""
    return re.sub(r"(?<![\d.])0+(?=\d)| |(?<=-)-", "", chain)


def _percent_as_fraction(quantity: Quantity) -> str:
    """Returns a percentage as a LaTeX fraction over 100, and a value without a unit as it is."""
    return rf"\frac{{{quantity.value}}}{{100}}" if quantity.unit else quantity.value


def _casefolded_words(words: str) -> list[str]:
    """Returns the words in lower case, without a leading article."""
    folded = re.split(r"[ -]+", words.casefold())
    return folded[1:] if len(folded) > 1 and folded[0] in ("a", "an", "the") else folded
