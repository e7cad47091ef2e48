"""Single values, by sympy and math-verify. Only verifier processes import this: any call here may never return.

Text reaches sympy through the LaTeX grammar alone, which hands nothing but runs of digits to `sympify`. math-verify's
`parse` is not used: it settles for any fragment that it can read, folds R and r together, and passes arithmetic to
`eval`.
"""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted

from verl_brorl.rewards.math.literals import is_opaque
from verl_brorl.rewards.math.notation import DECIMAL, compile_rules, rewrite, tolerance, without_thousands
from verl_brorl.rewards.math.units import split_unit

_CONVERSION = ConversionConfig(lowercase_symbols=False)
_ROUNDED = re.compile(r"(-?\d+(?:\.(\d+))?)(?: ?\\cdot ?10\^\{(-?\d{1,3})\})?")


def _as_latex(value: Fraction) -> str:
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _repeating_decimal_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, cycle = match.groups()
    tail = Fraction(int(cycle), 10 ** len(fixed) * (10 ** len(cycle) - 1))
    return _as_latex(Fraction(f"{whole or 0}.{fixed}0") + tail)


def _plain_symbol(match: re.Match[str]) -> str:
    """Returns an ordinary symbol in place of a matched letter that the parser takes for a constant or function."""
    return f" q_{{{ord(match[1][:2][-1])}+{match[2] or match[3] or 'q'}}}"


_RATIONAL = r"\\(?:frac|binom)\{\d+\}\{\d+\}"
_FUNCTION = r"\\(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln)(?![a-z])(?:[_^]\{[^{}]*\})*+ ?"
_FOR_THE_PARSER = compile_rules(
    (r"\\unit\{(\w)\}", r"\1"),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{\d\})?) ?(\(?)([\d.]+) ?°", r"\1 \2{\\frac{\3\\pi}{180}}"),
    ("°", ""),
    # A function's bare argument ends at the next factor. The parser would take in the whole product.
    (
        rf"({_FUNCTION})(?:(\([^()]*\))|((?:[\w.]|\\(?:pi|theta|alpha|beta|phi|omega)| |\^\{{[^{{}}]*\}})+?))"
        r"(?= ?(?:\\cdot|e\^|/ ?\\(?!pi)|(?<!\\pi)(?<!\\pi )/))",
        lambda m: f"({m[1]}{m[2] or f'({m[3]})'})" if m[2] or m[3].strip() else m[0],
    ),
    (r"([\d.]+)%", r"\\frac{\1}{100}"),
    (r"\^(?:T|\{T\})", r"^{1 \\cdot T}"),  # not a transpose, which a number would survive
    # Floats would be compared to six places.
    (r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating_decimal_as_fraction),
    (rf"(?<![\d.]){DECIMAL}", lambda m: m[0] if m[0].isdigit() else _as_latex(Fraction(m[0]))),
    # Letters that the parser takes for constants or functions, and whose index it drops.
    (r"(?<!_)(\\[gG]amma(?!\()|[\u03b3ΓEI]|\b[ei](?=_))(?:_\{([^{}]*)\}|_(\w))?", _plain_symbol),
    # Of two rationals side by side the parser makes a mixed number, so that 2(3) is 5.
    (rf"((?<![\d_])\d+|\)|{_RATIONAL}) ?(?=\((?:[\d /{{}}]|\\frac)+\)|\\binom|\{{)", r"\1\\cdot "),
    (rf"(\)|{_RATIONAL}) ?(?=\d|\\frac)", r"\1\\cdot "),
)


@lru_cache(maxsize=1024)  # parsing is most of the cost, and a gold meets many answers
def parse(text: str) -> Any:
    """Returns the sympy expression or matrix of one normalised value, or None if it cannot be parsed."""
    if is_opaque(text := without_thousands(text)):
        return None
    text = rewrite(text, _FOR_THE_PARSER)
    if not re.search(r"\\sum|\\prod", text):
        text = re.sub(r"(?<![A-Za-z\\_])(?<!_\{)i(?![A-Za-z_])", "I", text)
    try:
        value = latex2sympy(text, is_real=True, normalization_config=None, conversion_config=_CONVERSION)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # the parser reports bad syntax as a bare Exception
        return None
    return value if isinstance(value, sympy.Expr | sympy.MatrixBase) and not value.has(sympy.zoo, sympy.nan) else None


def same_expression(gold_text: str, answer_text: str) -> bool:
    """Returns whether the two texts parse to equal expressions, allowing for a rounded decimal."""
    gold, answer = parse(gold_text), parse(answer_text)
    if gold is None or answer is None:
        return False
    allowed = tolerance(gold_text, answer_text)
    return _is_within(gold, answer, allowed) if allowed else equal(gold, answer)


def equal(gold: Any, answer: Any) -> bool:
    """Returns whether two sympy expressions or matrices are mathematically equal."""
    if gold == answer:
        return True
    if gold.is_Matrix or answer.is_Matrix:
        alike = gold.is_Matrix and answer.is_Matrix and gold.shape == answer.shape
        return alike and all(map(equal, sympy.Matrix(gold.doit()), sympy.Matrix(answer.doit())))
    # math-verify drops what is below 1e-15, and is slow to refute. So the difference is evaluated first.
    difference = gold.doit() - answer.doit()
    if _is_nonzero(difference.subs(_sample_point(difference))):
        return False
    return verify(gold, answer, timeout_seconds=None, raise_on_error=True)


def rounds_to(text: str, rounded_text: str) -> bool:
    """Returns whether the `a` of `a \\approx b` rounds to `b`, at the places that `b` has."""
    value, rounded = split_unit(text), split_unit(rounded_text, letters_are_units=True)
    if (exact := parse(value.value)) is None or not (match := _ROUNDED.fullmatch(without_thousands(rounded.value))):
        return False
    scale = Fraction(10) ** int(match[3] or 0)
    if rounded.unit == "%" and value.unit != "%":
        scale /= 100
    return _is_within(exact, sympy.Rational(Fraction(match[1]) * scale), scale * 501 / 10 ** (len(match[2] or "") + 3))


def factor_between(gold_sides: list[str], answer_sides: list[str], is_equation: bool) -> Any:
    """Returns the number by which one relation is a multiple of the other, or None."""
    sides = [parse(side) for side in gold_sides + answer_sides]
    if any(side is None or side.is_Matrix for side in sides):
        return None
    gold, answer = ((left - right).doit() for left, right in (sides[:2], sides[2:]))
    if is_equation:
        gold, answer = gold.as_numer_denom()[0], answer.as_numer_denom()[0]
    if not gold.free_symbols or gold.free_symbols != answer.free_symbols:
        return None
    factor = (gold / answer).subs(_sample_point(gold))
    return factor if factor.is_number and _is_nonzero(factor) and equal(gold, factor * answer) else None


def _is_within(first: Any, second: Any, allowed: Fraction) -> bool:
    """Returns whether both are numbers that differ by less than `allowed`."""
    numbers = all(not side.is_Matrix and side.is_number for side in (first, second))
    return numbers and (abs(first.doit() - second.doit()) - sympy.Rational(allowed)).is_negative is True


def _sample_point(expression: Any) -> dict[Any, Any]:
    """Returns arbitrary fixed values for the expression's symbols."""
    return {symbol: sympy.Rational(17 + 6 * i, 11) for i, symbol in enumerate(sympy.ordered(expression.free_symbols))}


def _is_nonzero(number: Any) -> bool:
    """Returns whether numerical evaluation shows for certain that the number is not 0."""
    try:
        size = abs(number.evalf(5, strict=True, maxn=1000))
    except PrecisionExhausted:
        return False
    return bool(size.is_Float and size != 0)
