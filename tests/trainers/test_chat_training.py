"""The trainers on conversations, and on mixtures of experts."""

import pytest
import real_templates
import tiny
import tiny_chat
import torch
import trl
from datasets import Dataset, IterableDataset
from ppo_helpers import ppo, tokens_in
from test_against_trl import assert_equals_trl
from tiny import assert_close
from tiny_chat import END, LAYOUTS, VOCABULARY, said
from transformers import AutoModelForSequenceClassification

from trl_tldr import DataConfig, RewardConfig, RewardTrainer, load_completions, load_reward_model
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges import Ledger, make_judge

TOOLS = [{"type": "function", "function": {"name": "add"}}]
ONE = {"per_device_train_batch_size": 1}
EXPERTS = {"num_local_experts": 4, "router_aux_loss_coef": 0.5}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_chat.tokenizer(eos=END)


def policy(seed=0):
    return tiny.policy("llama", seed, vocab_size=VOCABULARY, pad_token_id=None)


def scorer():
    return tiny.scorer("llama", vocab_size=VOCABULARY, pad_token_id=None)


def ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def trained(stage, rows, tokenizer, package=None, **settings):
    models = {"model": scorer() if stage == "reward" else policy()} | (
        {"ref_model": policy(5)} if stage == "dpo" else {}
    )
    settings = {"max_steps": 1, "learning_rate": 1e-2, "adam_epsilon": 1e-3} | settings
    dataset = rows if isinstance(rows, IterableDataset) else Dataset.from_list(list(rows))
    return tiny.trained(
        stage, dataset=dataset, package=package, settings=settings, processing_class=tokenizer, **models
    )


@pytest.mark.parametrize("stage", ["dpo", "reward"])
@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"hh"}))
def test_a_downloaded_layout_gives_trls_step_on_its_own(stage, layout, tokenizer):
    rows = tiny_chat.pairs(4)

    ours, theirs = trained(stage, map(LAYOUTS[layout], rows), tokenizer), trained(stage, rows, tokenizer, trl)

    assert_close(tiny.weights(ours.model), tiny.weights(theirs.model), atol=2e-5, rtol=0)


def test_sft_takes_alpaca_as_prompts_and_completions(tokenizer):
    rows = [{"prompt": said("Add.\n\n1, 2"), "completion": said("3", first=1)}]

    ours = trained("sft", [{"instruction": "Add.", "input": "1, 2", "output": "3"}], tokenizer)

    assert_close(tiny.weights(ours.model), tiny.weights(trained("sft", rows, tokenizer, trl).model), atol=2e-5, rtol=0)


@pytest.mark.parametrize("stage", ["sft", "dpo", "reward"])
def test_a_control_token_in_a_message_stays_text(stage, tokenizer):
    pair = {"prompt": said(f"a{END}"), "chosen": said(f"b{END}c", first=1), "rejected": said("d", first=1)}
    row = {"messages": pair["prompt"] + pair["chosen"]} if stage == "sft" else pair

    [seen] = trained(stage, [row], tokenizer).train_dataset

    tokens = seen.get("input_ids") or seen.get("prompt_ids", []) + seen["chosen_ids"]
    assert tokens.count(tokenizer.eos_token_id) == 2 and tokenizer.decode(tokens).count(END) == 4


def streamed(rows):
    """Without known columns, as a generator's or a mapped stream is."""
    return Dataset.from_list(list(rows)).to_iterable_dataset().map(dict)


def as_read_by(stage, pair):
    return {"messages": pair["prompt"] + pair["chosen"]} if stage == "sft" else pair


@pytest.mark.parametrize(
    ("stage", "layout"), [("sft", None), ("dpo", None), ("reward", None), ("dpo", "sharegpt"), ("sft", "alpaca")]
)
def test_it_stays_text_late_in_a_stream_too(stage, layout, tokenizer):
    pair = {"prompt": said(f"a{END}"), "chosen": said(f"b{END}c", first=1), "rejected": said("d", first=1)}
    rows = [as_read_by(stage, row) for row in [*tiny_chat.pairs(4), pair]]
    if layout == "alpaca":
        rows = [
            {"instruction": row["messages"][0]["content"], "output": row["messages"][-1]["content"]} for row in rows
        ]
    elif layout:
        rows = map(LAYOUTS[layout], rows)

    *_, seen = trained(stage, streamed(rows), tokenizer).train_dataset

    tokens = seen.get("input_ids") or seen.get("prompt_ids", []) + seen["chosen_ids"]
    assert tokens.count(tokenizer.eos_token_id) == 2 and tokenizer.decode(tokens).count(END) == 4


@pytest.mark.parametrize("stage", ["sft", "dpo", "reward"])
def test_a_stream_of_chats_gives_trls_step_and_counts_its_long_rows(stage, tokenizer, caplog):
    long = {"prompt": said("a " * 200), "chosen": said("b", first=1), "rejected": said("d", first=1)}
    rows = [as_read_by(stage, row) for row in [*tiny_chat.pairs(1), long, *tiny_chat.pairs(8)]]

    ours, theirs = (trained(stage, streamed(rows), tokenizer, package, max_length=100) for package in (None, trl))

    assert_close(tiny.weights(ours.model), tiny.weights(theirs.model), atol=2e-5, rtol=0)
    assert caplog.text.count("`max_length` drops or shortens these: train rows over 100 tokens (1)") == 1


@pytest.mark.parametrize(
    ("row", "settings", "learned"),
    [
        ({"messages": said(*"abcd")}, {"assistant_only_loss": True}, f"b{END}d{END}"),
        ({"messages": said(f"a{END}", "b", "c", f"{END}d")}, {"assistant_only_loss": True}, f"b{END}{END}d{END}"),
        ({"prompt": said("a"), "completion": said("b", first=1), "tools": TOOLS}, {}, f"b{END}\n"),
    ],
)
def test_a_stream_is_learned_only_where_its_settings_say(row, settings, learned):
    marked = "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    turn = "{% if m.role == 'assistant' %}" + marked + "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}"
    tokenizer = tiny_chat.tokenizer(tiny_chat.TEMPLATE.replace(" + m.content + '<|im_end|>\n' }}", " }}" + turn), END)
    trainer = trained("sft", streamed([row]), tokenizer, **settings)

    labels = trainer.data_collator([*trainer.train_dataset])["labels"][0]

    assert tokenizer.decode(labels[labels >= 0]) == learned


def test_a_streamed_row_without_a_response_is_dropped_and_counted(tokenizer, caplog):
    rows = [{"instruction": "a", "output": output} for output in ("", "b")]

    assert len([*trained("sft", streamed(rows), tokenizer).train_dataset]) == 1
    assert caplog.text.count("these are dropped: empty completion (1)") == 1


def test_assistant_only_loss_covers_every_turn_of_the_assistants(tokenizer):
    config = DataConfig(completions=tiny_chat.write("d", train=[{"messages": said(*"abcd")}]), validation_fraction=0)
    dataset, _ = load_completions(config, tokenizer, "train")
    trainer = tiny.trainer("sft", policy(), dataset, settings={"assistant_only_loss": True}, processing_class=tokenizer)

    labels = trainer.data_collator([trainer.train_dataset[0]])["labels"][0]

    assert tokenizer.decode(labels[labels >= 0]) == f"b{END}d{END}\n"


@pytest.mark.parametrize("package", [None, trl], ids=["ours", "trl"])
@pytest.mark.parametrize("given_as", ["messages", "ids", "rendered"])
def test_ppo_and_the_judge_score_a_chat_where_the_reward_model_was_trained(package, given_as, tokenizer, answer_with):
    trained("reward", tiny_chat.pairs(4), tokenizer, package).save_model("reward")
    asked, rollouts = said("Is 1 small?"), tiny.Rollouts()
    whole = torch.tensor([ids(tokenizer, said("Is 1 small?", "Yes."))])
    expected = AutoModelForSequenceClassification.from_pretrained("reward")(whole).logits.item()
    rendered = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    prompt = {"messages": asked, "ids": tokenizer.encode(rendered), "rendered": rendered}[given_as]
    answer_with(tokenizer.encode(f"Yes.{END}"))

    ppo(ONE, model=policy(), dataset=[prompt], reward_model="reward", processing_class=tokenizer, callbacks=[rollouts])

    assert rollouts.seen[0].scores.item() == pytest.approx(expected, abs=1e-5)
    assert make_judge("reward:reward")._reward(Ledger(), "Is 1 small?", "Yes.")[0] == pytest.approx(expected, abs=1e-5)


def test_a_model_that_trained_on_plain_text_reads_plain_text_whatever_its_tokenizer_has(tokenizer):
    rows = [{"prompt": "a", "chosen": " b", "rejected": " c"}]
    model = (trainer := trained("reward", rows, tokenizer)).model
    trainer.save_model("reward")

    expected = model(torch.tensor([tokenizer.encode(f"a b{END}")], device=tiny.DEVICE)).logits.item()
    assert make_judge("reward:reward")._reward(Ledger(), "a", "b")[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("extra", [{"tools": TOOLS}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_a_ppo_row_gets_the_ids_of_its_template_and_stops_at_the_end_of_turn(extra, rollouts):
    tokenizer, options = tiny_chat.tokenizer(), extra.get("chat_template_kwargs", extra)
    models = {"model": policy(), "reward_model": tokens_in, "processing_class": tokenizer}

    trainer = ppo(ONE | {"stop_token": None}, dataset=[{"prompt": said("Hi")} | extra], **models)

    assert list(rollouts[0].sequences.prompts[0]) == ids(tokenizer, said("Hi"), add_generation_prompt=True, **options)
    assert trainer.stop_tokens == {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(END)}


def test_grpo_under_gpt_oss_samples_the_whole_turn_and_rewards_can_tell_its_parts(monkeypatch):
    tokenizer, read = real_templates.tokenizer("gptoss"), []
    turn = "<|channel|>analysis<|message|>6 by 7<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"
    script = tokenizer.encode(turn)

    class UntilStopped(tiny.Scripted):
        def sample(self, prompts, noise, temperature, stop_tokens, *_):
            end = next(at for at, token in enumerate(script) if token in stop_tokens)
            return tiny.Scripted(lambda _: [script[: end + 1]] * len(prompts)).sample(prompts)

    def reward(completions, **_):
        read.extend(completion[0]["content"] for completion in completions)
        return [0.0] * len(completions)

    monkeypatch.setitem(tiny.ONLINE, "sampler", UntilStopped(None))
    model = tiny.policy("llama", vocab_size=len(tokenizer), pad_token_id=None, eos_token_id=None)
    settings = {"advantage_estimator": "grpo", "num_generations": 2, "per_device_train_batch_size": 2}
    models = {"model": model, "reward_model": reward, "processing_class": tokenizer}

    ppo(settings | {"response_length": len(script)}, dataset=[{"prompt": said("Hi")}] * 2, **models)

    assert set(read) == {"<think>6 by 7</think>42"}


@pytest.mark.parametrize("generations", [1, 2])
@pytest.mark.parametrize("heads", [(2, 1), (4, 2), (4, 1)])
def test_ppo_trains_on_a_prompt_of_one_token(generations, heads):
    model = tiny.policy("llama", num_attention_heads=heads[0], num_key_value_heads=heads[1])
    before = tiny.weights(model)

    ppo({"num_generations": generations}, model=model, dataset=[[5]], reward_model=tokens_in)

    assert tiny.distance(before, tiny.weights(model)) > 0


@pytest.mark.parametrize("reports", [True, False])
def test_ppo_adds_the_routers_loss_as_the_plain_model_computes_it(reports, answer_with):
    def gradient(**settings):
        model, record = tiny.policy("mixtral", output_router_logits=reports, **EXPERTS), tiny.Gradients()
        settings |= {"per_device_train_batch_size": 2}
        trainer = ppo(settings, model=model, dataset=[[4, 5, 6]], reward_model=tokens_in, callbacks=[record])
        assert model.config.output_router_logits is reports
        return {name[7:]: part for name, part in record.steps[0].items() if name.startswith("policy.")}, trainer

    answer_with([7, 8, 0], [9, 0])
    (with_loss, trainer), (without, _) = gradient(), gradient(router_aux_loss_coef=0)

    plain, batch = tiny.policy("mixtral", **EXPERTS), torch.tensor([[4, 5, 6, 7, 8, 0], [4, 5, 6, 9, 0, 1]])
    (0.5 * (loss := plain(batch, attention_mask=batch != 1, output_router_logits=True).aux_loss)).backward()
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    assert_close({name: with_loss[name] - without[name] for name in expected}, expected, atol=1e-5, rtol=1e-3)
    assert tiny.logged(trainer, "aux_loss") == [pytest.approx(loss.item(), rel=1e-4)]


def test_a_mixture_that_reports_its_router_samples_and_trains():
    ppo(
        model=tiny.policy("mixtral", output_router_logits=True, **EXPERTS),
        reward_model=tiny.scorer("mixtral", **EXPERTS),
    )

    with pytest.raises(UserError, match="has no router"):
        ppo({"router_aux_loss_coef": 0.1})


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_routers_loss_offline_equals_trls(stage):
    settings = {"router_aux_loss_coef": 0.5}
    if stage == "sft" and trl.__version__.startswith("1.12."):  # which adds that loss whole for each micro-batch
        settings["gradient_accumulation_steps"] = 1

    assert_equals_trl(stage, settings, make_model=lambda: tiny.policy("mixtral", **EXPERTS))


@pytest.mark.parametrize("architecture", ["granite", "lfm2"])
def test_the_reward_trainer_puts_a_head_on_a_backbone_that_has_no_classifier(architecture):
    tiny.policy(architecture).save_pretrained("base")
    args = RewardConfig(**tiny.QUIET, max_steps=1)
    trainer = RewardTrainer("base", args, train_dataset=tiny.pairs(), processing_class=tiny.tokenizer())

    trainer.train()
    trainer.save_model()

    assert_close(tiny.weights(load_reward_model("out")), tiny.weights(trainer.model))


def test_a_model_that_is_not_causal_is_refused_before_training():
    with pytest.raises(UserError, match=r"\(bert\) is not supported"):
        tiny.trainer("sft", tiny.policy("bert"))
