"""Equivalence by math-verify. Only verifier processes import this: any call here may never return.

Text reaches sympy through the LaTeX grammar alone. math-verify's `parse` is not used: it searches the text for any
fragment that it can read, folds R and r together, and passes plain arithmetic to `eval`.
"""

import re
from fractions import Fraction
from typing import Any

from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from math_verify import verify

from verl_brorl.rewards.guards import as_solution_set, confirms, is_within
from verl_brorl.rewards.literals import is_words
from verl_brorl.rewards.notation import rewrite, rules, split_list
from verl_brorl.rewards.numerals import DECIMAL, rounding_error, without_thousands

_NORMALISATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)


def _as_latex(value: Fraction) -> str:
    return rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, cycle = match.groups()
    tail = Fraction(int(cycle), 10 ** len(fixed) * (10 ** len(cycle) - 1))
    return _as_latex(Fraction(f"{whole or 0}.{fixed}0") + tail)


_FOR_THE_PARSER = rules(
    (r"\\unit\{(\w)\}", r"\1"),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{\d\})?) ?(\(?)([\d.]+) ?°", r"\1 \2{\\frac{\3\\pi}{180}}"),
    ("°", ""),
    (r"([\d.]+)%", r"{\\frac{\1}{100}}"),
    # Of two rationals side by side the parser makes a mixed number, so that 2(3) is 5.
    (r"((?<![\d_.])\d+|\)|\\(?:frac|binom)\{\d+\}\{\d+\}) ?(?=\((?:[\d ./{}]|\\frac)+\)|\\binom|\{)", r"\1\\cdot "),
    (r"(\)|\\(?:frac|binom)\{\d+\}\{\d+\}) ?(?=\d|\\frac)", r"\1\\cdot "),
    # Floats would be compared to six places.
    (r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating),
    (rf"(?<![\d.]){DECIMAL}", lambda m: m[0] if m[0].isdigit() else _as_latex(Fraction(m[0]))),
    (r"(?<=[(,{])[^(),{}\\]+(?=[),]|\\\})|^[^(),{}\\]+(?=,|$)|(?<=,)[^(),{}\\]+$", lambda m: _word_as_name(m[0])),
)


def _word_as_name(part: str) -> str:
    return rf"\text{{{part.strip().lower()}}}" if is_words(part.strip()) else part


def _both_signs(text: str) -> str:
    """The parser knows `a \\pm b` only at the top of an expression."""
    if text.startswith(r"\{") and text.endswith(r"\}") and text.count(r"\{") == 1:
        return rf"\{{{_both_signs(text[2:-2])}\}}"
    parts = []
    for part in split_list(text):
        signs = [("+", "-"), ("-", "+")] if re.search(r"\\(?:pm|mp)(?![a-z])", part) else [("", "")]
        parts += [re.sub(r"\\mp(?![a-z])", mp, re.sub(r"\\pm(?![a-z])", pm, part)) for pm, mp in signs]
    return ", ".join(parts)


def parse(text: str) -> Any:
    """The sympy object of a normalised answer, or None if it is not mathematics."""
    text = rewrite(_both_signs(without_thousands(text)), _FOR_THE_PARSER)
    if not re.search(r"\\sum|\\prod", text):
        text = re.sub(r"(?<![A-Za-z\\_])(?<!_\{)i(?![A-Za-z_])", "I", text)
    try:
        return latex2sympy(text, is_real=True, normalization_config=_NORMALISATION, conversion_config=_CONVERSION)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # the parser reports bad syntax as a bare Exception
        return None


def equivalent(gold_text: str, answer_text: str) -> bool:
    gold, answer = parse(gold_text), parse(answer_text)
    if gold is None or answer is None:
        return False
    if tolerance := max(rounding_error(text.rpartition("=")[2].strip()) for text in (gold_text, answer_text)):
        return is_within(gold, answer, tolerance)
    gold, answer = as_solution_set(gold, answer), as_solution_set(answer, gold)
    return verify(gold, answer, timeout_seconds=None, raise_on_error=True) and confirms(gold, answer)
