"""An answer as text: the many ways to type it made one, its exact value, and its lists, relations and brackets.

A rule of notation drops nothing but fonts, spacing and delimiters.
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

Rule = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u200b\u200c\u200d\ufeff", "")
    | dict.fromkeys("\u00b7\u22c5\u2219\u2217", r"\cdot ")
    | dict.fromkeys("\u2044\u2215\u00f7", "/")
    | dict.fromkeys("\u00b0\u00ba", r"^\circ ")
    | {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "∓": r"\mp ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne "}
    | {"\u222a": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∅": r"\emptyset ", "≈": r"\approx ", "\u211d": r"\mathbb{R}"}
    | {"√": r"\sqrt ", "∛": r"\sqrt[3] ", "…": r"\ldots ", "。": ".", "、": ",", "θ": r"\theta "}
    | {"\u00d7": r"\times ", "或": " or ", "且": " and ", "和": " and "}
)
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_ARGUMENT = rf"(?:{_BRACED}|(\\[a-z]+|\w))"
_VECTOR = r"\\(?:vec|overrightarrow|hat|mathbf|boldsymbol|bm) ?\{?[A-Za-z]+\}?"
_FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|csc|log|ln|exp"
# Longer answers are repetition loops. The bound also keeps every pattern that reads an answer cheap.
MAX_ANSWER_CHARS = 2000

DECIMAL = r"\d+(?:\.\d+)?(?:[eE][+-]?\d{1,3}(?![\d.]))?"
_SIGNED = rf"[+-]? ?{DECIMAL}"
THOUSANDS = r"(?<![\d,.(\[^_])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d|[^(\[]*[)\]])"
_PRODUCT = re.compile(rf"({_SIGNED})(?: ?\\cdot ?(?:10\^\{{([+-]?\d{{1,3}})\}}|(\d+)))?", re.A)
_QUOTIENT = re.compile(rf"([+-]?) ?(?:\\frac\{{({_SIGNED})\}}\{{({_SIGNED})\}}|({DECIMAL}) ?/ ?({DECIMAL}))", re.A)
_MIN_DIGITS = 6

APPROX = r"\approx"
MIRRORED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le"}
RELATION = r"[=<>]|\\(?:le|ge|ne|approx)(?![a-zA-Z])"
CONNECTIVE = r"[,;]? (?:and|or) |[,;]|\\cup(?![a-zA-Z])"
_NESTING = r"(?P<open>[(\[{]|\\begin)|(?P<close>[)\]}]|\\end)"
_ENCLOSED = re.compile(r"([(\[]|\\?\{)(.*?)([)\]]|\\?\})")


def compile_rules(*pairs: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[Rule]:
    """Compiles pairs of a regular expression and its replacement."""
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


def rewrite(text: str, steps: list[Rule]) -> str:
    """Applies each rule's substitution to the text in turn."""
    for pattern, replacement in steps:
        text = pattern.sub(replacement, text)
    return text.strip()


def _nfkc(match: re.Match[str]) -> str:
    """Returns the matched text in Unicode's NFKC form, so that ² becomes 2."""
    return unicodedata.normalize("NFKC", match[0])


def _braced_fraction(match: re.Match[str]) -> str:
    """Returns a matched fraction with braces around both of its arguments."""
    above, below = (match.re.sub(_braced_fraction, match[i] or match[i + 1] or "") for i in (1, 3))
    return rf"\frac{{{above}}}{{{below}}}"


# These come before NFKC, which alone would turn 2² into 22 and 1½ into 11/2.
_SMALL_DIGITS = compile_rules(
    ("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda m: f"^{{{_nfkc(m)}}}"),
    ("[₀-₉]+", lambda m: f"_{{{_nfkc(m)}}}"),
    ("[¼-¾⅐-⅞]", lambda m: r"\frac{" + _nfkc(m).replace("\u2044", "}{") + "}"),
)
_DECORATION = compile_rules(
    (r"[\s`]+", " "),
    (r"^_([^_]+)_\.?$", r"\1"),
    (r"\\(?:text)?color\{\w+\} ?(?:\{([^{}]*)\})?", r"\1"),
    (r"(?<![\w)}])(\*{1,3}|__)(?=\S)(.+?)\1(?![\w(\\])", r"\2"),
    (r"^\*+ ?|\*{2,}(?=\.?$)", ""),
    (r"(?<=\d)(?:\{,\} ?|,\\! ?)(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)((?:\\\\)*)(?:\\[,;: ]|\\q?quad\b|~) ?", r"\1 "),
    (r"(?<![\w.^])(?<!\\frac )\d{1,3}(?: \d{3})+(?![\d/])", lambda m: m[0].replace(" ", "")),
    (r"(?<!\\)((?:\\\\)*)\\[()\[\]!]", r"\1"),
    # A lone $ before a number is a currency, which `units` compares.
    (r"\\\$|^\$(?=[\d.][^$]*$)|(\$)", lambda m: "" if m[1] else "$"),
    (r"\\(?:displaystyle|textstyle|rm|bf|it)\b|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
    # Between vectors or sets this is no plain product.
    (rf"({_VECTOR}\)?|\b[A-Z](?= ?\\times ?[A-Z]\b)) ?\\times", r"\1\\cross "),
    (rf"\\(?:boxed|fbox|mathbf|boldsymbol|bm|underline) ?{_BRACED}", r"\1"),
    (r"\\(?:text(?:bf|it|rm|sf|tt|normal|up)?|math(?:rm|it|sf)|mbox|hbox|emph) ?\{", r"\\text{"),
    (r"\\frac\{\\text\{([^{}]*)\}\}\{\\text\{([^{}]*)\}(\^\d)?\}", r"\\text{\1}/\\text{\2}\3"),
    (r"(?<=\d) *\\mu ?\\text\{ ?(\w)\}", r" micro\1"),
    (r"(?<=\d) +\\Omega$|(?<=\d) ?Ω$", " ohm"),
    # An upright letter after a value may be a unit, as in 5\text{ m}.
    (r"(?<=[\d}]) ?\\text\{ ?([A-Za-z]) ?\}", lambda m: f" {m[1]}" if m[1] in "ei" else f" \\unit{{{m[1]}}}"),
    (r"(?<=[\^_])(\\text\{[^{}]*\})", r"{\1}"),
    (rf"\\text{_BRACED}", r" \1 "),
    (rf"\\text{_BRACED}", r" \1 "),
    (r" +", " "),
    (r"^ ?(?i:(?:final )?answer) ?: ?", ""),
    (r"(?<!\.)[ .,;]*(?<!\.\.\.)$", ""),
)
_SPELLING = compile_rules(
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (rf"\\operatorname\{{({_FUNCTIONS})\}}", r"\\\1 "),
    (r"\\times(?![a-zA-Z])|(?<!\*)\*(?!\*)|(?<=\d) x (?=10\^)", r"\\cdot "),
    (r"\*\*", "^"),
    (r"\\([lg])eq(?:slant)?(?![a-zA-Z])", r"\\\1e"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\\neq(?![a-zA-Z])", r"\\ne"),
    (r"\\in ?(?=[(\[]|\\\{)", "="),
    (r"\\varnothing|^\\\{ ?\\\}$", r"\\emptyset"),
    (r"(?<![\\\w])(?i:inf(?:inity)?)\b", r"\\infty"),
    (r"\+ ?\\infty", r"\\infty"),
    (r"\^ ?(?:\{ ?\\circ ?\}|\\circ(?![a-zA-Z]))|\\degree\b", "°"),
    (r" ?(?:\\?%|\bper ?cent\b)", "%"),
    (rf"(?:\bnp\.|\bmath\.|(?<![\\A-Za-z]))({_FUNCTIONS})(?![A-Za-z])", r"\\\1"),
    (r"\\sqrt(\[3\])? ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt\1{\2}"),
    (r"\\sqrt(\[3\])? ?(\d+(?:\.\d+)?|\\pi|[A-Za-z])", r"\\sqrt\1{\2}"),
    (rf"\\frac ?{_ARGUMENT} ?{_ARGUMENT}", _braced_fraction),
    (r" (?=[_^])", ""),
    (r"\^\(((?:[^()]|\([^()]*\))*)\)", r"^{\1}"),
    (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"\\log_ ?(10|\d)", r"\\log_{\1}"),
    (r"_ ?(\d+|[a-z](?![a-z]))", r"_{\1}"),
    (r"(\\(?:vec|hat|bar)) ([A-Za-z])", r"\1{\2}"),
    (r"\( ?\\begin\{array\}\{[lcr]+\}([^()]*)\\end\{array\} ?\)", r"\\begin{pmatrix}\1\\end{pmatrix}"),
    (r"(?<=\d)\^\{ ?(st|nd|rd|th) ?\}", r"\1 "),
    (r"\\langle ?", "("),
    (r" ?\\rangle", ")"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<=\d)\.(?![\d.]|\\overline|\\bar)", ""),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r" (?:(AND|\\land|\\wedge)|OR|\\lor|\\vee) ", lambda m: " and " if m[1] else " or "),
    (r"(?<=[,;])(?=(?:and|or) )", " "),
    (r"^(?:\\approx|=) ?", ""),
    (r" +", " "),
)


@lru_cache(maxsize=4096)  # a group has one gold, and few different answers
def normalise(text: str) -> str:
    """Returns the answer without fonts, delimiters and Unicode, in one spelling of each LaTeX command."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", rewrite(text, _SMALL_DIGITS).translate(_SYMBOLS))
    return rewrite(rewrite(text, _DECORATION), _SPELLING)


# Exact values of integers, decimals and simple fractions: most answers, and no work for sympy.


def without_thousands(text: str) -> str:
    """Returns the text without the commas that separate thousands."""
    return re.sub(THOUSANDS, lambda m: m[0].replace(",", ""), text) if "," in text else text


@lru_cache(maxsize=4096)
def exact_value(text: str) -> Fraction | None:
    """Returns the value of an integer, a decimal, a simple product or a fraction, or None for any other text."""
    text = without_thousands(text)
    if match := _PRODUCT.fullmatch(text):
        return _parse_number(match[1]) * Fraction(10) ** int(match[2] or 0) * int(match[3] or 1)
    if (match := _QUOTIENT.fullmatch(text)) and (divisor := _parse_number(match[3] or match[5])):
        return (-1 if match[1] == "-" else 1) * _parse_number(match[2] or match[4]) / divisor
    return None


def _parse_number(text: str) -> Fraction:
    return Fraction(text.replace(" ", ""))


def tolerance(gold: str, answer: str) -> Fraction:
    """Returns how far apart two values may lie, exclusive, because one is a rounded decimal. It is mostly 0."""
    both_decimals = re.fullmatch(r"[-\d.]+", gold + answer)
    if both_decimals and len(gold) == len(answer):
        return Fraction(0)
    # Against another decimal the gold is exact, unless it has the length of a printed float.
    gold_is_exact = re.fullmatch(r"-?[\d.]+", answer) and len(gold) < 16
    return max(_last_place(answer), Fraction(0) if gold_is_exact else _last_place(gold))


def _last_place(text: str) -> Fraction:
    """Returns one unit in the last place of a decimal with at least six places and significant digits, or else 0.

    math-verify asks for the places alone, which makes all tiny numbers equal.
    """
    text = text.rstrip("0")
    if not re.fullmatch(rf"-?\d+\.\d{{{_MIN_DIGITS},}}", text) or len(Decimal(text).as_tuple().digits) < _MIN_DIGITS:
        return Fraction(0)
    # A float is noise from its 16th digit on.
    return max(Fraction(1, 10 ** len(text.partition(".")[2])), abs(Fraction(text)) / 10**15)


# Cuts a normalised answer into lists, relations and brackets. The parser would merge or drop some of their parts.


class Parts(NamedTuple):
    parts: list[str]
    joins: list[str]  # what stood between them


def split(text: str, separator: str, thousands: bool = False) -> Parts:
    """Splits the text at each separator that no bracket encloses. With `thousands`, 1,234 stays whole."""
    parts, joins, depth, start = [], [], 0, 0
    pattern = f"{_NESTING}|(?P<join>{separator})"
    for token in re.finditer(f"{pattern}|{THOUSANDS}" if thousands else pattern, text):
        depth += bool(token["open"]) - bool(token["close"])
        if token["join"] and depth == 0:
            parts.append(text[start : token.start()].strip())
            joins.append(token[0].strip(",; ") or token[0])
            start = token.end()
    return Parts([*parts, text[start:].strip()], joins)


def enclosed(text: str) -> tuple[str, str]:
    """Returns the brackets around the whole text and what they hold: `(]` and `1, 2` for (1, 2].

    Both are empty if there are none.
    """
    if not (match := _ENCLOSED.fullmatch(text)):
        return "", ""
    depth = 0
    for char in match[2]:
        if (depth := depth + (char in "([{") - (char in ")]}")) < 0:
            return "", ""
    return match[1][-1] + match[3][-1], match[2].strip()


def is_single_value(text: str) -> bool:
    """Returns whether the text is one value, and not a list, a set or a relation."""
    return not re.search(rf"{RELATION}|{CONNECTIVE}|\\(?:pm|mp|mathbb)|^\\?\{{", re.sub(THOUSANDS, "", text))
