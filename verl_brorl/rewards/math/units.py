"""Separates a value from what is recognised as its unit. math-verify drops any trailing text, even a variable."""

import re
from typing import NamedTuple

from verl_brorl.rewards.math.notation import exact_value

_SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12, "bn": 10**9, "万": 10**4, "亿": 10**8}
SCALE_WORD = "|".join(_SCALES)
_SCALED = re.compile(rf"(?<![\d,])(\d[\d,]*+(?:\.\d++)?) ?({SCALE_WORD})s?(?![a-z])", re.I)
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yuan", "₹": "rupee"}
_PRICE = re.compile(rf"(-?) ?([{''.join(_CURRENCIES)}]) ?(-?[\d\\].*?)(?:(?<=\d) ?([kKMB]))?")
_PRICE_SCALES = {"k": " thousand", "K": " thousand", "M": " million", "B": " billion", None: ""}

# Words that change a value or take it back.
_NEVER_A_UNIT = re.compile(
    rf"(?:{SCALE_WORD}|\w*illion|mil|mio|mln|mn|grand|gross|score|ten|half|halve|quarter|third|fourth|fifth|sixth"
    r"|\w+(?:[eio]nth|dth)(?<!month)|eighth|one|two|three|four|five|six|seven|eight|nine|zero|factorial|root|doubled"
    r"|twice|plus|minus|negative|over|divided|mod|modulo|more|less|fewer|least|most|than|above|below|under|up|greater"
    r"|not|no|never|i|is|wrong|incorrect|false|maybe|perhaps|possibly|probably|or|but|if|unless|except|etc|other|so"
    r"|because|then|we|the|to|mille|ppm)s?",
    re.I,
)
_SYNONYMS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches, "
    "ft foot feet, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter millilitre, yr year, "
    "L l liter litre, s sec second, min minute, h hr hour, ° deg degree, rad radian, dollar usd, sq square, cu cubic, "
    "/ per, N newton, J joule, W watt, V volt, A ampere, K kelvin, C celsius, F fahrenheit, hz hertz, %, am, pm, st, "
    "nd, rd, th, ohm, mol, atm, cal, kcal, kwh, rpm, cent, euro, yuan, yen, rupee, unit, day, week, month, cup, "
    "yd yard, gallon, ton, people, men, women, children, fish, sheep, dice, teeth, mice, geese, deer, candy, total, "
    "bar, mbar, torr, mmhg, psi, db decibel, bq becquerel, gy, sv, wb weber, T tesla, H henry, gauss, lux, lm lumen, "
    "erg, dyne, da dalton, amu, au, ly, angstrom, pa pascal, coulomb, farad, kbit, kb, mb, gb, btu, hp, ha hectare"
)
_SHORT_NAME = {name: names.split()[0] for names in _SYNONYMS.split(", ") for name in names.split()}
_SHORT_NAME |= {"mph": "mi / h", "kph": "km / h"}
_PREFIXED = re.compile(r"(?:[TGMkcdmnp]|micro)?(?i:m|g|s|l|j|w|v|a|n|f|c|hz|pa|ev|mol|pc)")

_TOKEN = r"(?:\\unit\{[A-Za-z]\}|[^\W\d_]+(?:[.'-][^\W\d_]*)*|[°%])(?: ?\^\{-?\d\})?"
_VALUE_AND_TAIL = re.compile(
    rf"(.*?(?:[\d}})\]]|\\pi\b))( ?\(?{_TOKEN}(?:(?: ?/ ?| ?\\cdot ?| |(?<=°)){_TOKEN}){{0,4}}\)?)"
)
_TAIL_WORD = re.compile(r"\\unit\{([A-Za-z])\}|\\cdot|(\^\{-?\d\}|[^\W\d_]+|[°%/])")


class Quantity(NamedTuple):
    value: str
    unit: str = ""


def split_unit(text: str, *, letters_are_units: bool = False) -> Quantity:
    """Splits the text into its value and its unit, which may be "".

    `letters_are_units` reads the end of `5 m` as metres, where it could as well be a variable.
    """
    if price := _PRICE.fullmatch(text):
        value, unit = split_unit(price[1] + price[3] + _PRICE_SCALES[price[4]])
        return Quantity(value, f"{_CURRENCIES[price[2]]} {unit}".strip())
    text = _SCALED.sub(lambda m: rf"{m[1].replace(',', '')} \cdot {_SCALES[m[2].lower()]} ", text).strip()
    text = re.sub(
        r" +", " ", re.sub(r"\b([ap])\.? ?m\b\.?(?<!\b[ap] m)", lambda m: m[1].lower() + "m", text, flags=re.I)
    )
    match = _VALUE_AND_TAIL.fullmatch(text) if not text[-1:].isdigit() else None
    if match and _is_unit(match[1], match[2], letters_are_units):
        unit = " ".join(_short_name(word) or word.lower().removesuffix("s") for word in _unit_words(match[2]))
        unit = re.sub(r"sq (\w+)|(\w+) squared", r"\1\2 ^{2}", unit)
        return Quantity(match[1], re.sub(r"cu (\w+)|(\w+) cubed", r"\1\2 ^{3}", unit))
    return Quantity(text)


def units_agree(first: str, second: str) -> bool:
    """Returns whether two units are compatible.

    One may say more than the other, as "cups of flour" and "$5 per hour" do, but not as "cm^2" or "km/h" do.
    """
    short, long = sorted((first.split(), second.split()), key=len)
    free = not short or short[-1] in _CURRENCIES.values()
    return long[: len(short)] == short and (free or all(word.isalpha() for word in long[len(short) :]))


def _unit_words(tail: str) -> list[str]:
    """Returns the words, exponents and signs in the text that follows a value."""
    return [marked or word for marked, word in _TAIL_WORD.findall(tail) if marked or word]


def _short_name(word: str) -> str | None:
    """Returns a known unit's abbreviation, or None. Case counts in a single letter, and between milli and mega."""
    if len(word) > 1 and _PREFIXED.fullmatch(word) and word.lower() not in _SHORT_NAME.keys() - {"mm", "mg", "ml"}:
        return word[0] + word[1:].lower() if word[0] in "mM" else word.lower()
    forms = (word,) if len(word) == 1 else (word.lower(), word.lower().removesuffix("s"))
    return next((_SHORT_NAME[form] for form in forms if form in _SHORT_NAME), None)


def _is_unit(value: str, tail: str, letters_are_units: bool) -> bool:
    """Returns whether the text after a value is its unit, and not a variable or a word that changes the value."""
    words = [word for word in _unit_words(tail) if word[0] != "^"]
    first, is_number, is_spaced = words[0], exact_value(value) is not None, tail[0] == " "
    if tail.count("(") != tail.count(")") or any(map(_NEVER_A_UNIT.fullmatch, words)) or first in ("squared", "cubed"):
        return False
    if first in "°%":
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)|[°%]", value) and (len(words) == 1 or first == "°")
    if not first.isascii():
        return not re.search("[\u0370-\u03ff十百千万亿]", first)
    if tail.lstrip(" (").startswith(r"\unit"):
        return bool(_short_name(first))
    # Short symbols in italics could be variables, as in 3mg or \frac{1}{2} m v^2.
    after_decimal = is_spaced and is_number and "frac" not in value
    if len(first) == 1:
        alone = letters_are_units and len(words) == 1
        return after_decimal and all(map(_short_name, words)) and (alone or words[1:2] == ["/"])
    if _short_name(first):
        return after_decimal or (first != "mg" and (len(first) > 3 or first.lower().removesuffix("s") in _SHORT_NAME))
    # Any other noun is recognised by its plural, as in "12 red apples", by the number 1, or by brackets.
    counted = (
        value == "1"
        or (is_number and "(" in tail)
        or any(len(word) > 2 and (word[-1] == "s" or _short_name(word)) for word in words)
    )
    return is_spaced and counted and len(first) > 2 and bool(re.search("[aeiouy]", first))
