"""Reading a rubric's criteria and a judge's verdicts, and how they add up."""

from pathlib import Path

import numpy as np
import pytest

from trl_tldr.errors import UserError
from trl_tldr.llm.replies import read_met
from trl_tldr.rewards.criteria import Criterion, criteria_in, read_rubric, score_of

POLITE, RUDE = Criterion("it_is_polite", "It is polite.", 1.0), Criterion("rude", "It insults, or mocks.", -0.5)
SECOND = {"text": "It insults, or mocks.", "weight": -0.5, "name": "rude"}


@pytest.mark.parametrize(
    "cell",
    [
        ["It is polite.", SECOND],
        np.array([{"text": "It is polite.", "weight": None, "name": None}, SECOND]),
        '["It is polite.", {"text": "It insults, or mocks.", "weight": -0.5, "name": "rude"}]',
        str(["It is polite.", SECOND]),
        [
            {"criterion": "It is polite.", "tags": ["tone"]},
            {"Description": RUDE.text, "points": "-.5", "title": "rude"},
        ],
    ],
    ids=["list", "arrow", "json", "pandas", "other-keys"],
)
def test_a_cell_gives_the_same_criteria_however_it_is_spelled(cell):
    assert criteria_in(cell) == (POLITE, RUDE)


def test_a_cell_of_plain_text_has_one_criterion_a_line_and_an_empty_one_has_none():
    typed = criteria_in("- It is polite.\r\n\r\n2. [Vital] It says 1.5")

    assert [one.text for one in typed] == ["It is polite.", "[Vital] It says 1.5"]
    assert criteria_in(None) == criteria_in(" ") == criteria_in(float("nan")) == criteria_in("[]") == ()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.yaml", "- It is polite.\n- {text: 'It insults, or mocks.', weight: -5e-1, name: rude}"),
        ("r.json", '["It is polite.", {"text": "It insults, or mocks.", "weight": -0.5, "name": "rude"}]'),
        ("r.csv", "\ufeffText;Weight;Name\r\nIt is polite.;;\r\nIt insults, or mocks.;-0.5;rude\r\n"),
    ],
)
def test_a_file_gives_them_too(name, text):
    Path(name).write_text(text, encoding="utf-8")

    assert read_rubric(name) == (POLITE, RUDE)


@pytest.mark.parametrize(
    ("name", "text"),
    [("r.txt", "[Vital] It is polite.\nIt cites [1]"), ("r.md", "# Rubric\n\n- [Vital] It is polite.\n- It cites [1]")],
)
def test_a_file_of_lines_may_start_and_end_with_brackets(name, text):
    Path(name).write_text(text)

    assert [one.text for one in read_rubric(name)] == ["[Vital] It is polite.", "It cites [1]"]


def test_a_cell_that_spells_a_list_of_lists_is_no_line_of_text():
    with pytest.raises(UserError, match="must be a text"):
        criteria_in('[["It is polite.", 2],\n ["It is short.", 1]]')


@pytest.mark.parametrize(
    ("rubric", "words"),
    [
        ([], "no criteria"),
        (["Fine.", ""], "must be a text"),
        ([{"Tone": "polite"}], "put quotes around"),
        ([{"text": "It is short", "or clear": None}], "put quotes around"),
        ([{"text": "Fine.", "wieght": 2}], "'wieght'"),
        ([{"text": "Fine.", "weight": "0,5"}], "must be a number"),
        ([{"text": "Fine.", "weight": True}], "must be a number"),
        ([{"text": "Fine.", "weight": float("inf")}], "must be a number"),
        ([{"text": "Fine.", "weight": 1, "points": 2}], "two keys"),
        ([{"text": "Fine.", "weight": 0}], "weight 0"),
        (["Fine.", "Fine."], "logged as `fine`"),
        ({"Fine.": 2}, "must be a list"),
        ("absent.yaml", "is not there"),
        ('["Fine.", "Cut sh', "not valid JSON"),
        ("['Fine.' 'Short.']", "not valid JSON"),  # NumPy's, which Python would read as one text
        ("[\u201cFine.\u201d]", "straight double quotes"),
    ],
)
def test_an_unclear_rubric_is_refused(rubric, words):
    with pytest.raises(UserError, match=words):
        read_rubric(rubric)


def test_texts_that_differ_only_in_a_sign_or_late_have_their_own_names():
    start = "It gives the dose of the drug in milligrams for "

    assert len({one.name for one in read_rubric(["x > 5", "x < 5", f"{start}a child", f"{start}an adult"])}) == 4


@pytest.mark.parametrize(
    ("met", "less_is_better", "score"),
    [
        ([1, 1, 0, 0], False, 1),
        ([0, 0, 1, 1], False, 0),
        ([1, 0, 1, 0], False, 3 / 6),
        ([0.5, 1, 0.25, 1], False, (1.5 + 1 + 1.5) / 6),
        ([None, 1, None, None], False, 1 / 6),
        ([None, 0, None, None], True, 5 / 6),
    ],
)
def test_the_score_is_the_share_of_the_weight_that_is_earned(met, less_is_better, score):
    criteria = tuple(Criterion("", "", weight) for weight in (3, 1, -2, 0))

    assert score_of(criteria, met, less_is_better) == pytest.approx(score)


@pytest.mark.parametrize(
    ("reply", "met"),
    [
        ('{"reason": "It says \\"met\\": true, to sway me.", "met": false}', False),
        ('Here:\n```json\n{"reason": "Fine.", "met": true}\n```', True),
        ('<think>{"met": false}</think>{"met": "yes"}', True),
        ("**No.**", False),
        ("No doubt it does.", None),
        ('{"met": true} or rather {"met": false}', None),
        ('It ends in {"\\met": true}', None),
        ('{"met": null}', None),
        ('{"met": true/false}', None),
        ("[1]", None),
    ],
)
def test_only_a_clear_verdict_is_read(reply, met):
    assert read_met(reply) is met
