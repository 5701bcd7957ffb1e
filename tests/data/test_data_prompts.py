"""Which prompts are the same, and which rows are no prompts at all."""

import json
import unicodedata
from pathlib import Path

import pandas as pd
import pytest
from data_helpers import pythia

from trl_tldr.data import DataConfig
from trl_tldr.data.loading import load_with_keys
from trl_tldr.data.pairs import read_pairs

SUMS = "prompt,answer\nAdd 1 and 2.,3\nAdd 2 and 2.,4\nAdd 5 and 1.,6\n"
POSTS = "prompt,completion,votes\nA cat sings.,Loud.,3\nA dog barks.,Louder.,4\n"
WORDS = "prompt,answer\napple,5\nfig,3\nmelon,5\n"


def load(name, text=None):
    if text is not None:
        Path(name).write_text(text)
    return load_with_keys("prompts", DataConfig(prompts=name, validation_fraction=0), pythia(), "train")


def as_lines(prompts):
    return "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)


def test_the_spellings_of_a_prompt_count_as_one():
    prompt = "Is the café's\nroof red?"
    spellings = [prompt + " ", prompt.replace("\n", "\r\n"), unicodedata.normalize("NFD", prompt), prompt.upper()]
    spellings += [
        prompt.replace("'", "\u2019"),
        prompt.replace(" ", "\u00a0"),
        "\u200b" + prompt.replace("?", " \uff1f"),
    ]

    rows, report = load("a.jsonl", as_lines([prompt] * 93 + spellings))

    assert (report.kept, report.prompts) == (100, 1) and rows["prompt"][93:] == spellings
    assert "kept 100 of 100 (1 distinct prompt)" in report.drop_warning() and "distinct prompts: 1" in str(report)


def test_prompts_that_differ_in_little_stay_apart():
    prompts = ["Sort 1 23", "Sort 12 3", "Is 3 - 2 odd?", "Is 3 + 2 odd?", "el año", "el ano", "猫", "犬"]

    assert load("a.jsonl", as_lines(prompts))[1].prompts == len(prompts)


@pytest.mark.parametrize(
    ("text", "kept", "labels"),
    [
        ("prompt\n" + "Say hello.\n" * 100 + "Total\n", 100, ["Total"]),
        (SUMS + "Total,13\n", 3, ["Total"]),
        (SUMS + ',\nGRAND TOTAL:,"1,300.00"\nAverage,4.33\n', 3, ["GRAND TOTAL:", "Average"]),
        (SUMS + "Subtotal,13\nAdd 0 and 1.,1\n", 4, ["Subtotal"]),
        (POSTS + "Total,2,=SUM(C2:C3)\nA cow moos.,Low.,1\n", 3, ["Total"]),
        ("id;prompt\n1;A cat sings.\n2;A dog barks.\nSumme;2\n", 2, ["Summe"]),
        ("prompt\n猫在唱歌\n狗在叫\n牛在吃草\n合计\n", 3, ["合计"]),
        (WORDS + "Total,13\n", 3, ["Total"]),
    ],
)
def test_a_row_that_sums_up_the_others_is_named_and_left_out(text, kept, labels):
    rows, report = load("a.csv", text)

    assert len(rows) == kept and report.dropped == {f'summary row "{label}"': 1 for label in labels}


@pytest.mark.parametrize(
    "text",
    [
        POSTS + "Total,The sum of all parts.,7\n",
        SUMS + "Total the numbers 6 and 7.,13\n",
        SUMS + "Total,5\nAdd 0 and 1.,1\n",
        SUMS + "Sum 6 7,13\n",
        "prompt,answer\nCount 3,6\nCount 4,10\nCount 5,15\n",
        WORDS + "mean,4\nTotal,5\n",
        "prompt\nTotal\n",
    ],
)
def test_a_real_prompt_that_resembles_one_is_kept(text):
    assert load("a.csv", text)[1].dropped == {}


def test_a_summary_row_is_found_after_an_export_and_in_a_file_of_pairs(caplog):
    Path("a.csv").write_text(POSTS + "Total,,7\n")
    pd.read_csv("a.csv").to_json("a.jsonl", orient="records", lines=True)
    pd.read_csv("a.csv").to_parquet("a.parquet")
    Path("pairs.csv").write_text("prompt,a,b\nA cat sings.,Loud.,Soft.\nTotal,1,1\n")

    assert load("a.jsonl")[1].dropped == load("a.parquet")[1].dropped == {'summary row "Total"': 1}
    assert len(read_pairs("pairs.csv")) == 1 and 'summary row "Total" (1)' in caplog.text
