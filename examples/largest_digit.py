"""Writes a task with a checkable answer, for largest_digit.yaml beside it.

python examples/largest_digit.py digits
trl_tldr run examples/largest_digit.yaml --data.prompts digits
"""

import json
import random
import sys
from itertools import product
from pathlib import Path

folder, generator = Path(sys.argv[1]), random.Random(0)
rows: dict[str, list[dict[str, object]]] = {"train": [], "validation": []}
# Each answer is equally common, so always saying the same digit is right one time in seven.
for answer in range(3, 10):
    questions = [digits for digits in product(range(answer + 1), repeat=4) if max(digits) == answer]
    for number, digits in enumerate(generator.sample(questions, 175)):
        prompt = "The largest of {}, {}, {} and {} is".format(*digits)
        rows["validation" if number < 40 else "train"].append({"prompt": prompt, "answer": answer})

folder.mkdir(parents=True, exist_ok=True)
for split, own in rows.items():
    generator.shuffle(own)
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
