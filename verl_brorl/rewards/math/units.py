"""Separates a value from its unit. math-verify's own rule drops any trailing text: `million`, `or more`, a variable."""

import re
from typing import NamedTuple

_SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12, "bn": 10**9, "万": 10**4, "亿": 10**8}
_SCALES |= {"kscale": 10**3, "mscale": 10**6, "bscale": 10**9}  # as `normalise` writes $2K, $2M and $2B
SCALE_WORD = "|".join(_SCALES)
_SCALED = re.compile(rf"(?<![\d,])(\d[\d,]*+(?:\.\d++)?) ?({SCALE_WORD})s?(?![a-z])", re.I)

# Words that change a value or take it back.
_NEVER_A_UNIT = re.compile(
    rf"(?:{SCALE_WORD}|\w*illion|mil|mio|mln|mn|grand|gross|score|ten|half|halve|quarter|third|fourth|fifth|sixth"
    r"|\w+(?:[eio]nth|dth)(?<!month)|eighth|one|two|three|four|five|six|seven|eight|nine|zero|factorial|root|doubled"
    r"|twice|plus|minus|negative|over|divided|mod|modulo|more|less|fewer|least|most|than|above|below|under|up|greater"
    r"|not|no|never|i|is|wrong|incorrect|false|maybe|perhaps|possibly|probably|or|but|if|unless|except|etc|other|so"
    r"|because|then|we|the|to|mille|ppm)s?",
    re.I,
)
_SYNONYMS = [
    "mm millimeter millimetre",
    "cm centimeter centimetre",
    "m meter metre",
    "km kilometer kilometre",
    "in inch inches",
    "ft foot feet",
    "yd yard",
    "mi mile",
    "mg milligram",
    "g gram",
    "kg kilogram",
    "lb pound",
    "oz ounce",
    "ml milliliter millilitre",
    "l liter litre",
    "s sec second",
    "min minute",
    "h hr hour",
    "yr year",
    "° deg degree",
    "rad radian",
    "dollar usd",
    "sq square",
    "cu cubic",
    "/ per",
    "n newton",
    "j joule",
    "w watt",
    "v volt",
    "hz hertz",
    "am",
    "pm",
    "nm",
    "ms",
    "ev",
    "kj",
    "kw",
    "pa",
]
_SHORT_NAME = {name: names.split()[0] for names in _SYNONYMS for name in names.split()}
_SHORT_NAME |= {"mph": "mi / h", "kph": "km / h"}

_TOKEN = r"(?:\\unit\{[A-Za-z]\}|[^\W\d_]+(?:[.'-][^\W\d_]*)*|°)(?: ?\^\{-?\d\})?"
_VALUE_AND_TAIL = re.compile(
    rf"(.*?(?:[\d}})\]]|\\pi\b))( ?\(?{_TOKEN}(?:(?: ?/ ?| ?\\cdot ?| |(?<=°)){_TOKEN}){{0,4}}\)?)"
)
_TAIL_WORD = re.compile(r"\\unit\{([A-Za-z])\}|\\cdot|(\^\{-?\d\}|[^\W\d_]+|[°/])")


class Quantity(NamedTuple):
    value: str
    unit: str = ""


def split_unit(text: str, *, letters_are_units: bool = False) -> Quantity:
    """`letters_are_units` reads the end of `5 m` as metres, where it could as well be a variable."""
    text = _SCALED.sub(lambda m: rf"{m[1].replace(',', '')} \cdot {_SCALES[m[2].lower()]} ", text).strip()
    text = re.sub(r" +", " ", re.sub(r"\b([ap])\. ?m\b\.?", r"\1m", text, flags=re.I))
    match = _VALUE_AND_TAIL.fullmatch(text) if not text[-1:].isdigit() else None
    if match and _is_unit(match[1], match[2], letters_are_units):
        return Quantity(match[1], _canonical(match[2]))
    return Quantity(text)


def _is_unit(value: str, tail: str, letters_are_units: bool) -> bool:
    words = [marked or word for marked, word in _TAIL_WORD.findall(tail) if (marked or word).isalpha()]
    if tail.count("(") != tail.count(")"):
        return False
    if any(map(_NEVER_A_UNIT.fullmatch, words)) or words[:1] in (["squared"], ["cubed"]):
        return False
    first = tail.lstrip(" (")
    if first.startswith("°"):
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value)
    if first.startswith(r"\unit"):
        return words[0] not in ("k", "M", "B")  # thousands, millions, billions
    word = words[0]
    if len(word) == 1 and word.isascii():
        return tail[0] == " " and word.lower() in _SHORT_NAME and (letters_are_units or len(words) > 1)
    if word.lower().removesuffix("s") in _SHORT_NAME or word.lower() in _SHORT_NAME or not word.isascii():
        return not re.search("[\u0370-\u03ff十百千万亿]", word)
    if word in ("st", "nd", "rd", "th"):
        return value[-1].isdigit()
    return tail[0] == " " and len(word) > 2 and bool(re.search("[aeiou]|ys$", word)) and word not in ("abc", "abcd")


def _canonical(tail: str) -> str:
    words = [(marked or word).lower() for marked, word in _TAIL_WORD.findall(tail) if marked or word]
    unit = " ".join(_SHORT_NAME.get(word) or _SHORT_NAME.get(w := word.removesuffix("s"), w) for word in words)
    unit = re.sub(r"sq (\w+)|(\w+) squared", r"\1\2 ^{2}", unit)
    return re.sub(r"cu (\w+)|(\w+) cubed", r"\1\2 ^{3}", unit)
