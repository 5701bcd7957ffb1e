"""Votes that arrive after a label stage has finished."""

import csv
import json
from pathlib import Path

import pytest
from tiny_runs import stages

from trl_tldr.cli import main

BALLOT = Path("run/votes/ballot.csv")


def vote(*votes):
    with BALLOT.open(encoding="utf-8-sig", newline="") as file:
        ids = [row["id"] for row in csv.DictReader(file)]
    with BALLOT.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "vote"), *zip(ids, votes, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "later", "decided"), [("dpo", ("a", "b", "a"), 3), ("reward", ("a", "b", ""), 2), ("dpo", "a  ", 1)]
)
def test_a_stage_that_starts_without_the_label_stage_trains_on_the_latest_votes(finished, kind, later, decided):
    votes = {"kind": "label", "pairs": 3, "ballot": True, "min_votes": 1, "response_length": 8}
    recipe = {"extends": "tiny.yaml", "stages": ["votes", "again"], "votes": votes, "again": {"kind": kind}}
    Path("mine.yaml").write_text(json.dumps(recipe))
    assert main(["run", "mine.yaml"]) == 3
    vote("a", "tie", "b")
    assert main(["run", "mine.yaml", "--stages=votes"]) == 0
    vote(*later)

    assert main(["run", "mine.yaml", "--stages=again"]) == 0

    assert stages()["votes"]["ties"] == 0 and stages()["votes"]["decided"] == decided
    assert "tie" not in stages()["again"]["data"]["labels"]["votes"]["dropped"]
