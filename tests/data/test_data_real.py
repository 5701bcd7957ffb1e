"""Against figures measured independently on real TL;DR data."""

import pytest
from data_helpers import comparisons_from, ids, pythia, read_jsonl, real_data, summaries_from

from trl_tldr.data import DataConfig, encode_prompt


@pytest.mark.long
def test_real_summaries_have_the_known_lengths_and_fit_the_papers_limits():
    _, report = summaries_from(real_data("tldr"), max_completion_length=53)

    assert (report.read, report.kept, report.lengths["prompt"].max) == (2494, 2494, 512)
    assert [round(report.lengths[name].mean) for name in ("prompt", "completion")] == [344, 34]


def test_the_longer_real_summary_wins_as_often_as_known():
    pairs, _ = comparisons_from(real_data("comparisons"), split="validation", max_comparison_length=169)

    assert len(pairs) == 576
    assert sum(len(pair["chosen_ids"]) > len(pair["rejected_ids"]) for pair in pairs) == 333


def test_mixed_real_rows_tokenise_as_their_joined_text_and_as_a_single_post():
    path = real_data("schemas/openai_comparisons_mixed.jsonl")

    pairs, _ = comparisons_from(path)

    assert sum(prompt.startswith("Article:\n") for prompt in pairs["prompt"]) == 6
    for raw, pair in zip(read_jsonl(path), pairs, strict=True):
        assert pair["prompt_ids"] == encode_prompt(DataConfig(), pythia(), raw["info"])[0]
        for side in ("chosen", "rejected"):
            assert pair["prompt_ids"] + pair[f"{side}_ids"] == ids(pair["prompt"] + pair[side] + "<|endoftext|>")


def test_carperai_rows_have_one_eos_despite_the_string_in_their_text():
    path = real_data("schemas/carperai_comparisons.jsonl")

    pairs, report = comparisons_from(path)

    assert all(pair[side].count(0) == 1 for pair in pairs for side in ("chosen_ids", "rejected_ids"))
    assert report.notes["special token as text"] == sum("<|endoftext|>" in str(row) for row in read_jsonl(path))
