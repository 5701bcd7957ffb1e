"""How long a browser takes to open the report of a long run. See docs/speed.md.

The episodes of a finished run are repeated until there are enough. The run itself is not changed.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from itertools import count, cycle, groupby
from operator import itemgetter
from pathlib import Path

from playwright.sync_api import sync_playwright

from trl_tldr.pipeline.running.reporting import write_report
from trl_tldr.runs.rollouts import ROLLOUTS_FOLDER, SavedRollouts

WEIGHTS = shutil.ignore_patterns("*.safetensors", "checkpoint-*")
AFTER_PAINTING = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def lengthen(folder: Path, episodes: int) -> int:
    """Returns how many it then holds."""
    saved = SavedRollouts(folder)
    steps = [list(rows) for _, rows in groupby(saved.read(), itemgetter("step"))]
    if not steps:
        sys.exit(f"The stage {folder.parent.name} has saved no episodes.")
    shutil.rmtree(folder)
    numbers, written = count(), 0
    for step, rows in enumerate(cycle(steps), start=1):
        if written >= episodes:
            break
        groups = {group: next(numbers) for group in dict.fromkeys(row["group"] for row in rows)}
        saved.add(step, [row | {"step": step, "group": groups[row["group"]]} for row in rows])
        written += len(rows)
    return written


def seconds_to_open(file: Path, chromium: str) -> float:
    """In a new browser, until the page's script has run and its result is painted."""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        started = time.perf_counter()
        page.goto(file.as_uri(), wait_until="load")
        page.evaluate(AFTER_PAINTING)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("--stage", default="rl", help="its online stage")
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if (chromium := shutil.which("chromium")) is None:
        sys.exit("This needs Chromium on the PATH.")

    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(options.run, Path(scratch, "run"), ignore=WEIGHTS)
        episodes = lengthen(run / options.stage / ROLLOUTS_FOLDER, options.episodes)
        started = time.perf_counter()
        write_report([run], page := run / "report.html")
        writing = time.perf_counter() - started
        print(f"{episodes:,} episodes give a page of {page.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s.")
        seconds = [seconds_to_open(page, chromium) for _ in range(options.repeats)]
    print(f"It opens in {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}).")


if __name__ == "__main__":
    main()
