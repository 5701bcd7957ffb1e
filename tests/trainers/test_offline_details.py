"""The further fields of the SFT, reward and DPO trainers."""

import math
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import assert_close
from transformers import AutoModelForSequenceClassification

from trl_tldr import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import scores
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.loading import load_reward_model

pair_stages = pytest.mark.parametrize("stage", ["reward", "dpo"])


def whole_rows(dataset, column="completion"):
    return [torch.tensor([[*tiny.tokenizer().encode(row["prompt"] + row[column]), tiny.EOS]]) for row in dataset]


@pytest.mark.long
@pytest.mark.parametrize("micro_batch", [1, 3, 8])
def test_paper_sft_loss_is_the_mean_of_each_whole_sequences_own_loss(micro_batch):
    model, rows = tiny.policy(), whole_rows(tiny.completions())
    expected = sum(model(row, labels=row).loss.item() for row in rows) / 8
    settings = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": math.ceil(8 / micro_batch)}

    def loss(**overrides):
        return tiny.logged(tiny.trained("sft", settings=settings | overrides, paper=True), "loss")[0]

    assert loss() == pytest.approx(expected, abs=1e-5)
    assert loss(loss_average="token") != pytest.approx(expected, abs=1e-3)
    assert loss(completion_only_loss=True) != pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [
        ("sft", {"loss_average": "sequence", "loss_type": "dft"}, "`loss_average` cannot be combined"),
        ("sft", {"max_tokens_per_pass": 99, "loss_type": "dft"}, "`max_tokens_per_pass` cannot be combined"),
        ("sft", {"max_tokens_per_pass": -1}, "must be above 0"),
        ("sft", {"loss_average": "row"}, "must be one of 'token', 'sequence'"),
        ("dpo", {"max_tokens_per_pass": 99, "loss_type": "ipo"}, "`max_tokens_per_pass` cannot be combined"),
        ("dpo", {"group_by_prompt": True, "train_sampling_strategy": "group_by_length"}, "both decide the order"),
        ("reward", {"max_tokens_per_pass": 0}, "must be above 0"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(stage, settings, message):
    with pytest.raises(UserError, match=message):
        tiny.trainer(stage, settings=settings)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("head_init", "deviation"), [("scaled_normal", 1 / math.sqrt(257)), ("default", 0.3)])
def test_head_initialisation(head_init, deviation, lora):
    adapter = {"peft_config": LoraConfig(r=2, task_type="SEQ_CLS")} if lora else {}
    model = tiny.scorer(hidden_size=256, num_hidden_layers=1)

    tiny.trainer("reward", model, settings={"head_init": head_init}, **adapter)

    (head,) = (weight for weight in model.score.parameters() if weight.requires_grad)
    assert head.std().item() == pytest.approx(deviation, rel=0.12)


@pytest.mark.parametrize(("score_at_eos", "position"), [(True, -1), (False, -2)])
def test_scored_token_when_eos_pads_is_the_same_in_training_and_after_a_reload(score_at_eos, position):
    settings = {"score_at_eos": score_at_eos, "learning_rate": 0.0, "max_steps": 1}
    trainer = tiny.trained("reward", settings=settings, processing_class=tiny.tokenizer(pad="<eos>"))
    trainer.save_model()
    model, rows = trainer.model, whole_rows(tiny.pairs(), "chosen") + whole_rows(tiny.pairs(), "rejected")

    expected = torch.cat([model.score(model.gpt_neox(row).last_hidden_state[0, position]) for row in rows])

    assert tiny.logged(trainer, "mean_reward")[0] == pytest.approx(expected.mean().item(), abs=1e-5)
    sequences = Sequences.cut([tuple(row[0].tolist()) for row in rows], [1] * 16)
    assert_close(scores(load_reward_model("out"), sequences), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_references_average_zero_after_centring_and_a_reload(lora):
    tiny.scorer().save_pretrained("base")
    references, adapter = tiny.completions(), {"peft_config": LoraConfig(r=2, task_type="SEQ_CLS")} if lora else {}
    settings = {"center_rewards": True, "learning_rate": 1e-2}
    trainer = tiny.trained("reward", "base", settings=settings, reference_dataset=references, **adapter)
    trainer.save_model()

    rows = [tuple(row[0].tolist()) for row in whole_rows(references)]
    centred = scores(load_reward_model("out"), Sequences.cut(rows, [1] * len(rows)))

    plain_model = trainer.model if lora else AutoModelForSequenceClassification.from_pretrained("out")
    plain = torch.cat([plain_model(row).logits[0] for row in whole_rows(references)])
    assert abs(plain.mean()) > 0.05
    assert_close(centred, plain - plain.mean())


def test_centring_without_references_uses_the_chosen_completions_and_says_so(caplog):
    model = tiny.trained("reward", settings={"center_rewards": True}).model

    chosen = torch.cat([model(row).logits[0] for row in whole_rows(tiny.pairs(), "chosen")])

    assert model.config.score_offset == pytest.approx(chosen.mean().item(), abs=1e-5)
    assert "centred on the chosen" in caplog.text


def test_without_centring_no_offset_is_kept_and_references_are_refused():
    tiny.trained("reward", tiny.scorer(score_offset=3.0)).save_model()

    assert "score_offset" not in Path("out/config.json").read_text()
    with pytest.raises(UserError, match="center_rewards=True"):
        tiny.trainer("reward", reference_dataset=tiny.completions())


def test_dpo_from_a_trained_adapter_starts_at_ln_2():
    model = get_peft_model(tiny.policy(), LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))

    trainer = tiny.trained("dpo", model, settings={"max_steps": 2, "learning_rate": 1e-2}, ref_model=None)

    first, second = tiny.logged(trainer, "loss")
    assert first == pytest.approx(math.log(2)) and second < first - 1e-3


@pytest.mark.parametrize("paper", [False, True])
def test_regrouped_sft_keeps_a_steps_gradient_and_metrics_and_pads_less(paper, layout):
    def step(**settings):
        recorder, model = tiny.Gradients(), tiny.policy()
        sizes, settings = tiny.count_embedded_tokens(model), settings | {"max_steps": 1, "global_batch_size": 16}
        trainer = tiny.trained("sft", model, tiny.completions(16), settings=settings, paper=paper, callbacks=[recorder])
        return recorder.steps, tiny.untimed(trainer.state.log_history[0]), sizes

    *plain, plain_sizes = step(per_device_train_batch_size=16)
    *regrouped, sizes = step(per_device_train_batch_size=2, max_tokens_per_pass=50)

    assert_close(regrouped, plain, atol=1e-5, rtol=1e-4)
    assert max(sizes) <= 50 and len(sizes) < 8
    assert (
        sum(sizes) == sum(plain_sizes) == plain[1]["num_tokens"] if layout == "packed" else sum(sizes) < plain_sizes[0]
    )


@pytest.mark.parametrize("reference", ["a model", "the policy", "an adapter"])
def test_a_precomputed_reference_takes_each_prompt_and_summary_once_and_gives_the_same_run(reference):
    rows = [*tiny.pairs(3, 4)]
    rows += [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]

    def run(precompute):
        model, anchor = tiny.policy(), tiny.policy(seed=5 if reference == "a model" else 0)
        if reference == "an adapter":
            model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
        given = reference == "a model" or (reference == "the policy" and not precompute)
        sizes = tiny.count_embedded_tokens(anchor if given else model)
        settings = {"precompute_ref_log_probs": precompute, "num_train_epochs": 2, "per_device_train_batch_size": 6}
        settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3}
        trainer = tiny.trainer(
            "dpo", model, Dataset.from_list(rows), settings=settings, ref_model=anchor if given else None
        )
        before_training = sum(sizes)
        trainer.train()
        return tiny.logged(trainer, "loss"), before_training, sum(sizes)

    (expected, *_), (losses, before_training, in_all) = run(False), run(True)

    distinct = {(row["prompt"], row["chosen"]) for row in rows}
    prompt_tokens = sum(len(prompt.split()) for prompt in {prompt for prompt, _ in distinct})
    assert before_training == prompt_tokens + sum(len(summary.split()) + 1 for _, summary in distinct)
    assert (in_all == before_training) == (reference == "a model")
    assert losses == pytest.approx(expected, abs=1e-4)


@pair_stages
@pytest.mark.parametrize("cap", [None, 60])
def test_grouping_keeps_a_steps_gradient_and_metrics_and_computes_fewer_tokens(stage, cap, layout):
    dataset = tiny.pairs(3, 4)
    dataset = dataset.add_column("margin", [i / 9 for i in range(12)]) if stage == "reward" else dataset

    def step(**settings):
        recorder, model = tiny.Gradients(), tiny.scorer() if stage == "reward" else tiny.policy()
        sizes = tiny.count_embedded_tokens(model)
        trainer = tiny.trained(stage, model, dataset, settings={"max_steps": 1} | settings, callbacks=[recorder])
        return recorder.steps, tiny.untimed(trainer.state.log_history[0]), sizes

    *plain, _ = step(per_device_train_batch_size=12)
    pair_by_pair = sum(len(f"{row['prompt']}{row['chosen']}{row['rejected']}".split()) + 2 for row in dataset)
    *grouped, sizes = step(
        per_device_train_batch_size=2, global_batch_size=12, group_by_prompt=True, max_tokens_per_pass=cap
    )

    assert_close(grouped, plain, atol=1e-5, rtol=1e-4)
    if layout == "packed":
        assert sum(sizes) < 0.7 * pair_by_pair
    else:  # every side of a pair is a row of its own, and is padded at most to the longest
        lengths = [row.numel() for side in ("chosen", "rejected") for row in whole_rows(dataset, side)]
        assert sum(lengths) <= sum(sizes) <= len(lengths) * max(lengths)
    assert len(sizes) == 1 if cap is None else max(sizes) <= cap


@pair_stages
@pytest.mark.parametrize("implicit", [False, True])
def test_group_by_prompt_puts_a_posts_pairs_side_by_side_and_reshuffles_each_epoch(stage, implicit):
    rows = [{"prompt": f" w{2 + i % 6}" * 9, "chosen": f" w{2 + i}", "rejected": " <eos>"} for i in range(18)]
    rows = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows] if implicit else rows

    def epochs(grouped):
        settings = {"group_by_prompt": grouped, "per_device_train_batch_size": 3}
        loader = tiny.trainer(stage, dataset=Dataset.from_list(rows), settings=settings).get_train_dataloader()
        return [[batch["input_ids"][:3, [0, 9]].T.tolist() for batch in loader] for _ in range(2)]

    first, second = epochs(grouped=True)

    assert all(len(set(posts)) == 1 for posts, _ in first + second)
    assert sorted(token for _, chosen in first for token in chosen) == list(range(2, 20))
    assert first != second
    assert not all(len(set(posts)) == 1 for posts, _ in epochs(grouped=False)[0])


def test_a_subclasss_own_loss_gets_plain_batches_in_a_short_last_step():
    class Mine(SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            seen.append(set(inputs))
            return model(input_ids=inputs["input_ids"]).logits.square().mean()

    seen, args = [], SFTConfig(**tiny.QUIET, global_batch_size=4, per_device_train_batch_size=2, num_train_epochs=1)

    Mine(tiny.policy(), args, train_dataset=tiny.completions(5), processing_class=tiny.tokenizer()).train()

    assert seen == [seen[0]] * 3


def test_a_subclasss_own_loss_gets_regrouped_rows_padded_with_the_pad_token():
    class Mine(RewardTrainer):
        def compute_loss(self, model, inputs, **others):
            rewards = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, 0]
            seen.extend(rewards.tolist())
            return super().compute_loss(model, inputs, **others)

    seen, pairs, model = [], tiny.pairs(4, 1), tiny.scorer()
    expected = [model(row).logits.item() for side in ("chosen", "rejected") for row in whole_rows(pairs, side)]
    args = RewardConfig(
        **tiny.QUIET, max_steps=1, global_batch_size=4, per_device_train_batch_size=1, group_by_prompt=True
    )

    Mine(model, args, train_dataset=pairs, processing_class=tiny.tokenizer()).train()

    assert sorted(seen) == pytest.approx(sorted(expected), abs=1e-5)


def test_a_loss_that_is_wholly_a_subclasss_own_is_refused_with_regrouping():
    class Mine(SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    args = SFTConfig(**tiny.QUIET, max_tokens_per_pass=20)

    with pytest.raises(UserError, match="Mine replaces the loss, so its steps cannot be regrouped"):
        Mine(tiny.policy(), args, train_dataset=tiny.completions(), processing_class=tiny.tokenizer()).train()


def test_opening_weight_weighs_the_first_two_labels_of_each_row():
    rows = [{"prompt_ids": [2, 3], "completion_ids": [4, 5, 6, 7]}, {"prompt_ids": [8, 9, 3], "completion_ids": [5]}]
    model, total = tiny.policy(), 0
    for row in rows:
        ids, start = torch.tensor([row["prompt_ids"] + row["completion_ids"]]), len(row["prompt_ids"])
        losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1].cpu(), ids[0, 1:], reduction="none")
        total += 3 * losses[start - 1 : start + 1].sum() + losses[start + 1 :].sum()

    trainer = tiny.trained("sft", dataset=Dataset.from_list(rows), settings={"opening_weight": 3, "max_steps": 1})

    assert tiny.logged(trainer, "loss") == pytest.approx([total.item() / 5], abs=1e-3)
