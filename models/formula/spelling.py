"""The ways in which one label gets written."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from .columns import spell

# The full-width characters of East Asian keyboards, and a word processor's blanks and punctuation.
WIDE = {code + 0xFEE0: chr(code) for code in range(ord("!"), ord("~") + 1)}
LOOKALIKES = WIDE | str.maketrans("\u00a0\u2018\u2019\u201c\u201d\u2013\u2014", " ''\"\"--")
_FLOAT = re.compile(r"-?\d+\.0|\d(?:\.\d+)?[eE]\+\d\d")  # pandas writes 7.0, and R 1e+05
_THOUSANDS = re.compile(r"\d{1,3}(?:[,.' ]\d{3})+")


def text_of(label: Any) -> str:
    """The text under which a label is matched between tables."""
    text = spell(label).strip()
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(LOOKALIKES)
    if _FLOAT.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def rough_text_of(label: Any) -> str:
    """The same without what a typist varies: case, accents, blanks, a last stop, leading zeros."""
    text = unicodedata.normalize("NFKD", text_of(label)).casefold()
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    return re.sub(r"[\s_\u0300-\u036f]|\.$|^0+", "", text)
