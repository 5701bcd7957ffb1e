"""Numbers as people and models write them, in prose or LaTeX. One is read whole, or not at all."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

LONGEST_NUMBER, LARGEST_EXPONENT = 100, 400
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_LATEX_PART = r"\s*(?:\{\s*(-?\d+(?:\.\d+)?)\s*\}|(\d))"
_LENGTHS = r"[mcdk]?m|in|ft|yd|mi|s|units?|\w*met(?:er|re)s?|inch(?:es)?|feet|yards?|miles?"

# In this order, they leave plain notation, such as `-2 1/2`, `2^10` or `1.5*10^3`.
_REWRITES = [
    (r"<<[^<>\n]{1,200}>>|</?[A-Za-z_]+>", " "),  # GSM8K's calculations, and tags
    (r"\\(?:text\w*|math\w\w|mbox)\s*\{([^{}]*)\}", r" \1 "),
    (r"\{,\s*\}|,\\!|(?<=\d)['’](?=\d{3}(?!\d))", ","),
    (r"\\[,;: ]|~", " "),
    (r"[−–]", "-"),
    (r"(?<![\w}%])(\$|\\[(\[]|\bis |=) *- +", r"\1 -"),
    (r"\b(?i:negative|minus) +(?=[$\d\\])", "-"),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\\(?:left|right|displaystyle)\b|\\[!()\[\]]|(?:\b[A-Z]{1,2})?\\?\$|[€£¥₹°]|\*\*|__|\^\{?\\circ\}?", ""),
    (r"\\%|\b(?:per ?cent(?:age)?|pct)\b", "%"),
    (r"\\(?:times|cdot)(?![a-z])|[×·]", "*"),
    (r"\\div(?![a-z])|[÷⁄]", "/"),
    (r"\\approx|≈", "="),
    (r"\^\{\s*(-?\d+)\s*\}", r"^\1"),
    (rf"(?<![A-Za-z])({_LENGTHS}) ?\^[23]\b", r"\1"),
    (r"[ \t]+", " "),
]

_DIGITS = r"[1-9]\d{0,2}(?:,\d{3})+(?![\d]|,\d)|[1-9]\d{0,2}(?: \d{3})+(?![\d/])|\d+"
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)}}-])-)?
    (?P<decimal>(?:{_DIGITS.replace(" ", "[ ]")})(?:\.\d+|(?P<comma>,\d+))?|(?<![\w.])\.\d+)
    (?: [ ](?P<over>\d+)/(?P<under>\d+)
      | [ ]?/[ ]?(?P<divisor>\d+(?:\.\d+)?)
      | (?:[eE]|[ ]?[*x][ ]?10\^)(?P<exponent>[-+]?\d+)
      | \^(?P<power>-?\d+) )?
    (?:[ ]?(?P<percent>%)|[ ](?P<scale>(?i:{"|".join(SCALES)}))\b)?""",
    re.ASCII | re.VERBOSE,
)
# What makes a number a part of something else: an expression, a word, a time, a range or a choice.
_JOINED_BEFORE = re.compile(
    r"(?:[A-Za-z^_{√/≤≥±.-]|sqrt ?\(?|\\[a-z]+ ?|\d[:,]|[\w)}] ?\+ ?\(?|[\d)}] ?[-*/x] ?\(?|[/^√≤≥±] ?\(?"
    r"|[<>≠!]= ?|[<>≠] ?|\b[a-z] - |\d%?,? or |between \S+ and |\d, \S*\d,(?: and)? )\Z"
)
_JOINED_AFTER = re.compile(
    r" ?(?:\\pi|pi\b|π|\\sqrt|√|\^|[+*/-] ?(?:[\\(π]|[a-z]\b(?<![hsmg])))|[xyzniabkK]\b|[.,]\d| ?\\[cdt]?frac"
)


class Number(NamedTuple):
    value: Fraction
    is_percentage: bool = False

    def equals(self, other: "Number") -> bool:
        """50% is both 50, as in "what percentage?", and 0.5."""
        if self.is_percentage == other.is_percentage or self.value == other.value:
            return self.value == other.value
        return self.value / 100 == other.value if self.is_percentage else other.value / 100 == self.value


def plain(text: str) -> str:
    """Without LaTeX, currencies and emphasis."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{found[0].translate(_SUPERSCRIPTS)}", text)
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return re.sub(rf"(\d ?)?\\[cdt]?frac{_LATEX_PART}{_LATEX_PART}", _fraction, text)


def _fraction(found: re.Match[str]) -> str:
    whole, over, under = found[1], found[2] or found[3], found[4] or found[5]
    sign = "-" if over.startswith("-") != under.startswith("-") else ""
    return f"{whole.strip() + ' ' if whole else ''}{sign}{over.lstrip('-')}/{under.lstrip('-')}"


def numbers_in(text: str) -> list[re.Match[str]]:
    """In `plain` text."""
    return list(_NUMBER.finditer(text))


def value_of(found: re.Match[str]) -> Number | None:
    """None if it does not stand alone, or is no finite number of a sane size."""
    before, after = found.string[max(found.start() - 60, 0) : found.start()], found.string[found.end() :]
    ends_a_list = re.search(r"\d(?:,| and|, and) \Z", before) and not after.lstrip(" ")[:1].isalpha()
    ends_a_range = re.search(r"\d%? to \Z", before) and not re.search(r"\bfrom \S+ to \Z", before)
    is_subtracted = found["minus"] and re.search(r"[\d)}] \Z", before)
    if _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(after) or ends_a_list or ends_a_range or is_subtracted:
        return None
    if len(found[0]) > LONGEST_NUMBER:
        return None
    if max(abs(int(found["exponent"] or 0)), abs(int(found["power"] or 0))) > LARGEST_EXPONENT:
        return None
    digits = found["decimal"].replace(" ", "")
    value = Fraction(digits.replace(",", ".") if found["comma"] and digits.count(",") == 1 else digits.replace(",", ""))
    try:
        value += Fraction(int(found["over"] or 0), int(found["under"] or 1))
        value = (value / Fraction(found["divisor"] or 1)) ** int(found["power"] or 1)
    except ZeroDivisionError:
        return None
    value *= Fraction(10) ** int(found["exponent"] or 0) * SCALES.get((found["scale"] or "").lower(), 1)
    return Number(-value if found["minus"] else value, found["percent"] is not None)
