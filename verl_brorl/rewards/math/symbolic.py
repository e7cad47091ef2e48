"""Equivalence by math-verify. Only verifier processes import this: any call here may never return.

Text reaches sympy through the LaTeX grammar alone, which hands nothing but runs of digits to `sympify`. math-verify's
`parse` is not used: it settles for any fragment that it can read, folds R and r together, and passes arithmetic to
`eval`.
"""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from math_verify import verify

from verl_brorl.rewards.math.guards import confirms, is_within
from verl_brorl.rewards.math.literals import is_words
from verl_brorl.rewards.math.notation import rewrite, rules, split_list
from verl_brorl.rewards.math.numerals import DECIMAL, tolerance, without_thousands
from verl_brorl.rewards.math.shapes import as_solution_set

_NORMALISATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_ENCLOSED = re.compile(r"([(\[]|\\\{)((?:[^()\[\]]|\([^()]*\))*)([)\]]|\\\})")


def _as_latex(value: Fraction) -> str:
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, cycle = match.groups()
    tail = Fraction(int(cycle), 10 ** len(fixed) * (10 ** len(cycle) - 1))
    return _as_latex(Fraction(f"{whole or 0}.{fixed}0") + tail)


_RATIONAL = r"\\(?:frac|binom)\{\d+\}\{\d+\}"
_FOR_THE_PARSER = rules(
    (r"\\unit\{(\w)\}", r"\1"),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{\d\})?) ?(\(?)([\d.]+) ?°", r"\1 \2{\\frac{\3\\pi}{180}}"),
    ("°", ""),
    (r"([\d.]+)%", r"\\frac{\1}{100}"),
    (r"\^(?:T|\{T\})", r"^{1 \\cdot T}"),  # not a transpose, which a number would survive
    # Floats would be compared to six places.
    (r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating),
    (rf"(?<![\d.]){DECIMAL}", lambda m: m[0] if m[0].isdigit() else _as_latex(Fraction(m[0]))),
    # Of two rationals side by side the parser makes a mixed number, so that 2(3) is 5.
    (rf"((?<![\d_])\d+|\)|{_RATIONAL}) ?(?=\((?:[\d /{{}}]|\\frac)+\)|\\binom|\{{)", r"\1\\cdot "),
    (rf"(\)|{_RATIONAL}) ?(?=\d|\\frac)", r"\1\\cdot "),
    (r"(?:^|(?<=[(,=])|(?<=\\\{))[\w ]+(?=$|[),]|\\\})", lambda m: _words_as_name(m[0].strip()) or m[0]),
)


def _words_as_name(part: str) -> str | None:
    """Words become one symbol, and so no product of letters that any anagram would equal."""
    wordy = is_words(part) or any(len(word) > 2 and is_words(word) for word in part.split())
    return rf"\text{{{part.lower()}}}" if wordy else None


def _both_signs(text: str) -> str:
    """The parser knows `a \\pm b` only at the top of an expression."""
    if text.startswith(r"\{") and text.endswith(r"\}") and text.count(r"\{") == 1:
        return rf"\{{{_both_signs(text[2:-2])}\}}"
    parts = []
    for part in split_list(text):
        signs = [("+", "-"), ("-", "+")] if re.search(r"\\(?:pm|mp)(?![a-z])", part) else [("", "")]
        parts += [re.sub(r"\\mp(?![a-z])", mp, re.sub(r"\\pm(?![a-z])", pm, part)) for pm, mp in signs]
    return ", ".join(parts)


@lru_cache(maxsize=1024)  # parsing is most of the cost, and a gold meets many answers
def parse(text: str) -> Any:
    """The sympy object of a normalised answer, or None if it is not mathematics."""
    text = rewrite(_both_signs(without_thousands(text)), _FOR_THE_PARSER)
    if not re.search(r"\\sum|\\prod", text):
        text = re.sub(r"(?<![A-Za-z\\_])(?<!_\{)i(?![A-Za-z_])", "I", text)
    try:
        value = latex2sympy(text, is_real=True, normalization_config=_NORMALISATION, conversion_config=_CONVERSION)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # the parser reports bad syntax as a bare Exception
        return None
    # A backward interval such as (5, 2] is read as the empty set, and so equal to any other.
    return None if value is sympy.EmptySet and "," in text else value


def _brackets_agree(gold: str, answer: str) -> bool:
    """The parser reads both (2, 1) and [2, 1] as one tuple, and math-verify takes a set for a tuple."""
    first, second = _ENCLOSED.fullmatch(gold), _ENCLOSED.fullmatch(answer)
    if not (first and second) or first.group(1, 3) == second.group(1, 3):
        return True
    size = len(split_list(first[2]))
    return size == 1 or (size > 2 and r"\{" not in (first[1], second[1]))


def equivalent(gold_text: str, answer_text: str) -> bool:
    if not _brackets_agree(gold_text, answer_text):
        return False
    if len(split_list(without_thousands(gold_text))) > 1:  # then 100,200 is a list too
        answer_text = answer_text.replace(",", ", ")
    gold, answer = parse(gold_text), parse(answer_text)
    if gold is None or answer is None:
        return False
    if allowed := tolerance(*(text.rpartition("=")[2].strip() for text in (gold_text, answer_text))):
        return is_within(gold, answer, allowed)
    gold, answer = as_solution_set(gold, answer), as_solution_set(answer, gold)
    # The guards come first: they refute most wrong answers at once, where math-verify would try to simplify.
    return confirms(gold, answer) and verify(gold, answer, timeout_seconds=None, raise_on_error=True)
