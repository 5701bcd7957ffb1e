"""Telling a model card as it was written from one that its owner has edited, and never writing over the second."""

import hashlib
import logging
import re
from itertools import count
from pathlib import Path

import yaml

from trl_tldr.data.pairs import write_whole

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
CHECKSUM_KEY = "trl_tldr_checksum"
CHECKSUM_LINE = re.compile(rf"^{CHECKSUM_KEY}: .*\n", re.MULTILINE)
GENERATED_TAG = "generated_from_trainer"
ONLY_METADATA = re.compile(r"\s*(?:---\n(.*)\n---\s*)?", re.DOTALL)


def with_checksum(card: str) -> str:
    """It goes into the metadata, which the Hub does not show as text."""
    checksum = hashlib.sha256(card.encode()).hexdigest()[:16]
    return card.replace("---\n", f"---\n{CHECKSUM_KEY}: sha256-{checksum}\n", 1)


def is_unedited(card: str) -> bool:
    return CHECKSUM_KEY in card and card == with_checksum(CHECKSUM_LINE.sub("", card, count=1))


def read_card(file: str | Path) -> str:
    return Path(file).read_text(encoding="utf-8", errors="replace")


def owners_card(folder: Path) -> str | None:
    """The folder's card, if it is one of ours that its owner has edited."""
    card = read_card(folder / CARD_FILE) if (folder / CARD_FILE).is_file() else ""
    return card if CHECKSUM_KEY in card and not is_unedited(card) else None


def write_card(folder: Path, card: str) -> None:
    """Unless the folder's card is its owner's work."""
    file = folder / CARD_FILE
    if file.is_file() and not is_unedited(earlier := read_card(file)):
        if CHECKSUM_KEY in earlier or GENERATED_TAG not in earlier:
            return
        # TRL or an earlier release wrote it, and nothing shows whether it was edited since.
        aside = next(path for number in count(1) if not (path := folder / f"README.earlier-{number}.md").exists())
        file.rename(aside)
        logger.info("The earlier model card is now %s.", aside)
    write_whole(file, card)


def replacement_for(published: str, card: str) -> str | None:
    """What may take the place of a repository's card, or None if that is its owner's work.

    A repository that was made on the Hub's website starts with metadata alone, such as a licence. That is kept.
    """
    if is_unedited(published):
        return card
    blank = ONLY_METADATA.fullmatch(published)
    if blank is None or not is_unedited(card):
        return None
    try:
        theirs = yaml.safe_load(blank[1] or "") or {}
    except yaml.YAMLError:
        return None
    if not isinstance(theirs, dict):
        return None
    _, ours, text = card.split("---\n", 2)
    return f"---\n{yaml.safe_dump(yaml.safe_load(ours) | theirs, sort_keys=False)}---\n{text}"
