"""The benchmark's formulas against PyTorch's count of what the passes really multiply."""

import pytest
import tiny
import torch
from arithmetic import Group, Shape, baseline, ours
from torch.utils.flop_counter import FlopCounterMode

from trl_tldr.models.compute.costs import DONE
from trl_tldr.models.compute.forward import scores, token_logprobs
from trl_tldr.models.sequences import Sequences

SHAPE = Shape(width=16, layers=2, vocabulary=tiny.VOCABULARY)
SEQUENCES = Sequences.of([range(2, 22)] * 3, [[5, 6], [7, 8, 9], [5, 6]])
GROUP = Group(prompt=20, distinct=[2, 3], every=[2, 3, 2])


def multiply_adds(loss):
    loss()  # the first pass probes the model
    with FlopCounterMode(display=False) as counter:
        loss().backward()
    return in_linear_layers(counter)


def in_linear_layers(counter):
    linear = ("aten.mm", "aten.addmm")
    return sum(count for op, count in counter.get_flop_counts()["Global"].items() if str(op) in linear) / 2


def test_formulas_match_counted_operations():
    policy, scorer = tiny.policy(intermediate_size=64), tiny.scorer(intermediate_size=64)
    rows = [torch.tensor([p + c]) for p, c in zip(SEQUENCES.prompts, SEQUENCES.completions, strict=True)]

    plain = multiply_adds(lambda: sum(policy(row, labels=row).loss for row in rows))
    shared = multiply_adds(lambda: token_logprobs(policy, SEQUENCES, SEQUENCES.mask()).sum())

    assert plain == baseline("sft", SHAPE, GROUP)
    assert shared == pytest.approx(ours("sft", SHAPE, GROUP), rel=0.01)  # the counter misses one in-place product
    assert multiply_adds(lambda: scores(scorer, SEQUENCES).sum()) == pytest.approx(
        ours("reward", SHAPE, GROUP), rel=0.001
    )


def test_ppo_formula_matches_a_counted_rollout():
    sizes = {"intermediate_size": 64}
    settings = {"max_steps": 1, "num_generations": 8, "temperature": 9.0, "gradient_checkpointing": False}
    models = {"model": tiny.policy(**sizes), "reward_model": tiny.scorer(**sizes)}
    trainer = tiny.trained("ppo", dataset=[{"input_ids": list(range(2, 22))}], settings=settings, **models)

    with FlopCounterMode(display=False) as counter:
        trainer.train()

    assert in_linear_layers(counter) == pytest.approx(ours("ppo", SHAPE, Group(20, [6] * 8, [6] * 8)), rel=0.015)


@pytest.mark.parametrize("lora", [False, True])
def test_the_logged_work_is_what_pytorch_counts(lora):
    model = tiny.policy(intermediate_size=64, num_hidden_layers=8)
    model = tiny.adapted(model) if lora else model
    counted = multiply_adds(lambda: token_logprobs(model, SEQUENCES, SEQUENCES.mask()).sum())
    tokens, operations = DONE.tokens, DONE.operations

    token_logprobs(model, SEQUENCES, SEQUENCES.mask())

    pairs = sum(range(1, 21)) + 21 + 22 + 21 + 22 + 23
    assert DONE.tokens - tokens == 25
    assert (DONE.operations - operations - 3 * 4 * 16 * 8 * pairs) / 2 == pytest.approx(counted, rel=0.04)
