"""Packed rows: attention in blocks against attention under the whole mask."""

import random

import pytest
import tiny
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from trl_tldr.errors import UserError
from trl_tldr.models.compute import layout as layouts
from trl_tldr.models.compute.attention import PackedMask
from trl_tldr.models.compute.forward import scores, token_logprobs
from trl_tldr.models.inspection import packs_rows
from trl_tldr.models.sequences import Sequences


def packed(sequences, multiple_of=None):
    return layouts.lay_out(sequences, True, torch.device("cpu"), torch.float32, multiple_of, pack=True).inputs


def test_a_packed_row_worked_by_hand():
    inputs = packed(Sequences.of([[2, 3], [9], [2, 3]], [[4], [8], [5, 6]]), multiple_of=8)

    assert inputs["input_ids"].tolist() == [[2, 3, 4, 5, 6, 9, 8, 0]]
    assert inputs["position_ids"].tolist() == [[0, 1, 2, 2, 3, 0, 1, 0]]
    visible = ["".join(".x"[seen] for seen in row) for row in (inputs["attention_mask"] == 0)[0, 0].tolist()]
    assert visible == ["x.......", "xx......", "xxx.....", "xx.x....", "xx.xx...", ".....x..", ".....xx.", ".......x"]


@pytest.mark.parametrize("seed", range(10))
def test_blocks_give_the_outputs_and_gradients_of_the_whole_mask(seed, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(layouts, "COMPLETION_TOKENS_PER_BLOCK", generator.randint(1, 15))
    prompts = generator.choices([tiny.tokens(generator, 1, 9) for _ in range(4)], k=12)
    mask = packed(Sequences.of(prompts, [tiny.tokens(generator, 0, 6) for _ in prompts]), 4)["attention_mask"]
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, mask.shape[2], 8, requires_grad=True) for heads in (4, 2, 2)]

    def attend(mask):
        output = scaled_dot_product_attention(*inputs, attn_mask=mask, scale=0.4, enable_gqa=True)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    assert type(mask.clone()) is torch.Tensor
    assert_close(attend(mask), attend(mask.clone()))


class AttentionSizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "attention" in operation.__name__ and "backward" not in operation.__name__:
            self.sizes.add((args[0].shape[2], args[1].shape[2]))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_models_compute_only_the_visible_blocks_also_when_they_recompute(architecture, reentrant, monkeypatch):
    monkeypatch.setattr(layouts, "COMPLETION_TOKENS_PER_BLOCK", 5)
    monkeypatch.setattr(PackedMask, "_whole", None)
    model = tiny.policy(architecture).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    sequences = Sequences.of([[2] * 20] * 3 + [[3] * 9], [[4, 5], [6, 7, 8], [9] * 4, [5]])
    token_logprobs(model, sequences, sequences.mask())

    with AttentionSizes() as attention:
        token_logprobs(model, sequences, sequences.mask()).sum().backward()

    assert attention.sizes == {(20, 20), (5, 25), (4, 24), (10, 10)}


def test_an_unknown_choice_of_layout_is_refused(monkeypatch):
    monkeypatch.setenv("TRL_TLDR_PACK", "yes")

    with pytest.raises(UserError, match="must be 1, 0 or unset"):
        scores(tiny.scorer(), Sequences.of([[2]], [[3]]))


@pytest.mark.parametrize("way", ["wrapped", "in place", "a layer", "forward"])
def test_a_compiled_model_is_not_packed(way):
    model = tiny.policy("llama")
    assert packs_rows(model)

    if way == "wrapped":
        model = torch.compile(model, backend="eager")
    elif way == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        (model if way == "in place" else model.model.layers[0]).compile(backend="eager")

    assert not packs_rows(model)
