from dataclasses import replace

import pytest
import tiny
import torch

from trl_tldr.audits.metrics import policy_metrics, rouge
from trl_tldr.audits.reward_model import preference_metrics
from trl_tldr.evaluation.likelihood import eos_loss, kl_to_reference, summary_loss
from trl_tldr.models.sequences import Sequences
from trl_tldr.rollouts.episode import episodes_from_data


def test_rouge_by_hand():
    # 3 of 4 and of 6 words match, 1 of 3 and of 5 pairs, and the longest common subsequence has 2 words.
    figures = rouge("The cat sat on a mat", "sat the cat down")

    assert figures == pytest.approx({"rouge1": 0.6, "rouge2": 0.25, "rougeL": 0.4})


def test_gain_is_paired_by_post():
    sft = [{"score": score, "tokens": 3, "ended": True} for score in (0.0, 100.0)]
    ppo = [{"score": 1.0, "tokens": 4, "ended": True}, {"score": 103.0, "tokens": 8, "ended": False}]

    figures = policy_metrics(ppo, sft)

    assert (figures["score_gain"], figures["score_gain_se"], figures["score_se"]) == pytest.approx((2, 1, 51))
    assert (figures["tokens"], figures["eos_rate"]) == (6, 0.5)


def test_a_tie_is_wrong_and_repeating_a_prompts_pairs_does_not_shrink_the_error():
    rows = [{"post": 0, "reward": [2, 1], "tokens": [1, 2]}, {"post": 1, "reward": [1, 1], "tokens": [1, 2]}]

    once, repeated = preference_metrics(rows), preference_metrics(rows * 50)

    assert once == repeated
    assert (once["reward"]["accuracy"], once["reward"]["accuracy_se"], once["longer_wins"]["accuracy"]) == (0.5, 0.5, 0)


def test_losses_and_kl_equal_the_plain_forward_pass():
    policy, reference = tiny.policy(), tiny.policy(seed=5)
    sequences, row = Sequences.of([[2, 3]], [[4, 5, tiny.EOS]]), torch.tensor([[2, 3, 4, 5, tiny.EOS]])
    ours, theirs = (torch.distributions.Categorical(logits=m(row).logits[0, 1:-1] / 0.7) for m in (policy, reference))

    def loss(first_label):
        return policy(row, labels=row.masked_fill(torch.arange(5) < first_label, -100)).loss.item()

    assert summary_loss(policy, sequences) == pytest.approx(loss(2))
    assert eos_loss(policy, sequences, tiny.EOS) == pytest.approx(loss(4))
    by_token, [whole] = torch.distributions.kl_divergence(ours, theirs), episodes_from_data([{}], sequences, [""])
    for mask in ([True, True, True], [True, False, True]):
        episode = replace(whole, loss_mask=tuple(mask))
        assert kl_to_reference(policy, reference, [episode], 0.7, 99, None) == pytest.approx(
            [by_token[mask].sum().item()]
        )
