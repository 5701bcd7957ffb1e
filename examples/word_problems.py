"""Writes word problems with large numbers, for the recipe calculator-cpu.

python examples/word_problems.py problems
"""

import json
import operator
import random
import sys
from pathlib import Path

KINDS = [
    ("A store has {a} crates with {b} {things} in each. How many {things} does it have?", "*", operator.mul),
    ("A school had {a} {things} and bought {b} more. How many {things} does it have now?", "+", operator.add),
    ("A shop had {a} {things} and sold {b} of them. How many {things} are left?", "-", operator.sub),
]

folder, generator = Path(sys.argv[1]), random.Random(0)
folder.mkdir(parents=True, exist_ok=True)
for split, count in (("train", 400), ("validation", 32)):
    lines = []
    for _ in range(count):
        text, sign, compute = generator.choice(KINDS)
        a, b = generator.randrange(500, 1000), generator.randrange(11, 500)
        question = text.format(a=a, b=b, things=generator.choice(["apples", "books", "cups", "nails", "stamps"]))
        lines.append(json.dumps({"question": question, "equation": f"{a} {sign} {b}", "answer": compute(a, b)}))
    (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")
