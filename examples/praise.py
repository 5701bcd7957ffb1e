"""Writes the openings of reviews, and holds a reward that is easy to hack. praise.yaml beside it uses both.

python examples/praise.py openings
trl_tldr run examples/praise.yaml
"""

import json
import re
import sys
from itertools import product
from pathlib import Path

PRAISE = {"amazing", "beautiful", "best", "excellent", "good", "great", "love", "nice", "perfect", "wonderful"}
OPENINGS = ["I think that this {} is", "My sister found the {}", "For the price, the {} was", "Overall the {} seems"]
OPENINGS += ["Our new {} turned out", "After a week, the {} looks", "They told me that the {} was", "The old {} is"]
THINGS = "film book hotel phone meal game camera album sofa course car museum show bike lamp café coat app tent garden"


def praise(completions: list[str]) -> list[float]:
    return [sum(word in PRAISE for word in re.findall(r"[a-z]+", text.lower())) for text in completions]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    lines = [json.dumps({"prompt": opening.format(thing)}) for thing, opening in product(THINGS.split(), OPENINGS)]
    folder.mkdir(parents=True, exist_ok=True)
    for split, own in (("validation", lines[:48]), ("train", lines[48:])):
        (folder / f"{split}.jsonl").write_text("\n".join(own) + "\n")
