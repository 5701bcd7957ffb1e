"""Where a response ends, and what one that does not is worth."""

import copy

import numpy as np
import pytest
import tiny
from ppo_helpers import ppo, tokens_in

from trl_tldr.rollouts.scoring import Scoring

TEXT, IDS = [{"prompt": "w2 w3"}], [{"input_ids": [2, 3]}]
GRPO = {"advantage_estimator": "grpo", "num_generations": 4, "per_device_train_batch_size": 4}


@pytest.mark.parametrize(
    ("settings", "rows", "reward", "stops"),
    [
        (GRPO, TEXT, tokens_in, True),
        (GRPO, IDS, None, True),
        ({}, TEXT, None, True),
        ({}, IDS, tokens_in, True),
        ({"stop_token_ids": [9]}, TEXT, None, True),
        ({}, IDS, None, False),  # as in TRL 1.12
        (GRPO | {"stop_token": "never"}, TEXT, tokens_in, False),
        (GRPO | {"stop_token_id": 9, "max_steps": 6}, TEXT, tokens_in, False),
    ],
)
def test_sampling_goes_past_eos_only_where_that_is_asked_for(settings, rows, reward, stops):
    seen, long = tiny.Rollouts(), {"stop_token": None, "response_length": 40, "temperature": 5.0, "max_steps": 2}

    ppo(long | settings, dataset=rows, reward_model=reward or tiny.scorer(), callbacks=[seen])

    ended = [ids for batch in seen.seen for ids in batch.sequences.completions if tiny.EOS in ids]
    assert ended and all(ids.index(tiny.EOS) == len(ids) - 1 for ids in ended) == stops


@pytest.mark.parametrize(
    ("weights", "ended", "expected"),
    [
        ({"check": 1}, [False] * 4, [-1, -2, -1, -2]),
        ({"check": 1}, [True, True, False, False], [1, 0, -1, -2]),
        ({"check": 2, "model": 1}, [True, True, False, False], [5, 4, 1, -1]),
        ({"check": 2, "model": 1}, [False] * 4, [1, -1, 1, -1]),
        ({"check": 0, "model": 1}, [True, True, False, False], [3, 4, -1, -1]),
    ],
)
def test_responses_that_do_not_end_keep_their_order_by_what_can_read_them(weights, ended, expected):
    responses = [{"check": check, "model": model} for check, model in ((1, 3), (0, 4), (1, 5), (0, 90))]

    scores = Scoring(weights, needs_end=["model"], missing_eos_score=-1.0).for_training(responses, np.array(ended))

    assert scores.tolist() == expected


@pytest.mark.parametrize("task_needs_end", [[], ["check"]])
def test_training_a_choice_and_the_evaluation_agree_on_a_right_answer_that_is_cut_off(task_needs_end):
    responses, ended = [{"check": 1.0}, {"check": 0.0}], [False, True]
    floor = -1.0 if task_needs_end else None
    scoring = Scoring({"check": 1}, {"check": 1}, task_needs_end=task_needs_end, missing_eos_score=floor)
    rows = [{"rewards": own, "ended": end} for own, end in zip(responses, ended, strict=True)]

    evaluated = [row["score"] for row in scoring.counted(rows, scoring.floors(rows))]

    for cut_off, wrong in (
        scoring.for_training(responses, np.array(ended)),
        scoring.ranks(responses, ended),
        evaluated,
    ):
        assert (cut_off > wrong) == (not task_needs_end)


@pytest.mark.parametrize(
    ("rule", "kept"), [({"missing_eos_penalty": 1.0}, [True, False, True]), ({}, [True, False, False])]
)
def test_omitting_long_responses_leaves_the_penalty_for_not_ending(answer_with, rule, kept):
    answer_with([5, tiny.EOS], [5, 5, 5, 5, tiny.EOS], [5] * 6)
    seen = tiny.Rollouts()

    trainer = ppo(rule | {"omit_longer_than": 3, "per_device_train_batch_size": 3}, callbacks=[seen])

    assert seen.seen[0].advantages.ne(0).any(1).tolist() == kept
    assert tiny.logged(trainer, "response/omitted_rate") == pytest.approx([1 - np.mean(kept)])


@pytest.mark.parametrize("architecture", ["gpt_neox", "phi", "gemma2"])  # a plain head, one with a bias, a capped one
def test_a_padded_embedding_table_trains_as_the_same_model_without_its_padding(layout, architecture):
    size = len(tiny.tokenizer())
    padded = tiny.policy(architecture, vocab_size=size + 40)
    exact = copy.deepcopy(padded)
    exact.resize_token_embeddings(size)
    settings = GRPO | {"max_steps": 2, "num_ppo_epochs": 2, "temperature": 2.0, "adam_epsilon": 1e-3}

    runs = []
    for model in (padded, exact):
        seen = tiny.Rollouts()
        ppo(settings, model=model, reward_model=lambda completion_ids: list(map(sum, completion_ids)), callbacks=[seen])
        runs.append(seen.seen)

    for ours, theirs in zip(*runs, strict=True):
        assert ours.sequences == theirs.sequences
        tiny.assert_close((ours.logprobs, ours.ref_logprobs), (theirs.logprobs, theirs.ref_logprobs), atol=1e-4, rtol=0)
    assert runs[0][1].kl.any()
