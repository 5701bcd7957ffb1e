"""Rewards as functions and as models with a tokenizer of their own, and the critic that is made without one."""

import math
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig
from ppo_helpers import ppo, same_weights, tokens_in
from tiny import assert_close
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from trl_tldr import Backbone, PPOConfig, PPOTrainer
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import token_values
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.reading import Reader

TWO = {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
ROWS = Dataset.from_list([{"prompt": "w4 w5", "answer": "w7"}, {"prompt": "w6", "answer": "w9"}])
CHAT = [{"role": "user", "content": "w4"}]


def letters(**options):
    """A tokenizer of 15 ids, by character."""
    backend = Tokenizer(models.BPE({c: n for n, c in enumerate(["<p>", "<e>", "<s>", *"w 0123456789"])}, []))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<p>", eos_token="<e>", **options)


def classifier(kind):
    if kind == "llama":
        return tiny.scorer("llama", vocab_size=15, pad_token_id=0, eos_token_id=1)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(kind, vocab_size=15, num_labels=1, pad_token_id=0, initializer_range=0.5, **sizes)
    return AutoModelForSequenceClassification.from_config(config).eval()


def test_a_function_gets_text_ids_and_the_datasets_columns(answer_with):
    def matches(prompts, completions, answer, log_metric, **others):
        seen.update(others, prompts=prompts, completions=completions)
        log_metric("mine", 4)
        return [float(ours == theirs) for ours, theirs in zip(completions, answer, strict=True)]

    seen = {}
    answer_with([7, 0], [8, 8])

    log = ppo(TWO, dataset=ROWS, reward_model=matches).state.log_history[0]

    assert (seen["prompts"], seen["completions"]) == (["w4 w5", "w6"], ["w7", "w8 w8"])
    assert seen["completion_ids"] == [[7, 0], [8, 8]]
    assert (log["objective/scores"], log["rewards/matches/mean"], log["mine"]) == (0.5, 0.5, 4)


def test_rewards_are_weighted_and_each_is_logged_where_it_applies(answer_with, rollouts):
    async def first_only(completions):
        return [10, None]

    answer_with([7, 0], [8, 8, 8, 0])
    plain = ppo(TWO, dataset=ROWS).state.log_history[0]

    mixed = ppo(TWO | {"reward_weights": [2, -1, 0.5]}, dataset=ROWS, reward_funcs=[tokens_in, first_only])

    assert_close(rollouts[1].scores, 2 * rollouts[0].scores + torch.tensor([-2 + 5, -4.0]))
    means = [tiny.logged(mixed, f"rewards/{name}/mean")[0] for name in ("reward_model", "tokens_in", "first_only")]
    assert means == pytest.approx([plain["objective/scores"], 3, 10])
    assert tiny.logged(mixed, "rewards/tokens_in/std") == pytest.approx([2**0.5])


def test_evaluation_passes_its_own_rows_and_shows_extra_columns(capsys):
    def given(answer, log_extra):
        log_extra("expected", answer)
        return [int(word[1:]) for word in answer]

    trainer = tiny.trainer("ppo", reward_model=given, dataset=ROWS, eval_dataset=ROWS.to_iterable_dataset())
    trainer.generate_completions()

    assert "expected" in capsys.readouterr().out and trainer.evaluate()["eval_rewards/given/mean"] == 8


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_reward_that_is_no_number_stops_with_its_name_and_leaves_the_checkpoint(bad):
    def breaking(completions, trainer_state):
        return [bad if trainer_state.global_step else 1.0] * len(completions)

    with pytest.raises(FloatingPointError, match=f"`breaking` is {bad} for the response"):
        ppo({"max_steps": 3, "save_strategy": "steps", "save_steps": 1}, reward_model=breaking)

    assert [path.parent.name for path in Path("out").glob("*/trainer_state.json")] == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1.0], "1 scores for 8 responses"),
        (lambda completions: 1.0, "a list of numbers"),
        (lambda completions: completions, "a list of numbers"),
        (lambda solution: [], "missing a required argument: 'solution'"),
    ],
)
def test_a_function_that_breaks_the_contract_is_told_how(function, message):
    with pytest.raises(UserError, match=message):
        ppo(reward_model=function)


@pytest.mark.parametrize("kind", ["llama", "bert", "roberta", "deberta-v2"])
def test_a_model_with_its_own_tokenizer_scores_the_text(kind, answer_with, rollouts):
    model, tokenizer, closing = classifier(kind), letters(), "<e>" * (kind == "llama")
    answer_with([7, 0], [18, 8, 8])

    trainer = ppo(TWO, dataset=ROWS, reward_model=model, reward_processing_classes=tokenizer)

    texts = (tokenizer(text + closing, return_tensors="pt").input_ids for text in ("w4 w5 w7", "w6 w18 w8 w8"))
    assert rollouts[0].scores.tolist() == pytest.approx([model(ids).logits.item() for ids in texts], abs=1e-5)
    assert trainer.value_model.config.vocab_size == tiny.VOCABULARY


def test_a_text_too_long_for_the_model_loses_its_start_and_is_counted(answer_with, rollouts, caplog):
    model = classifier("bert")
    answer_with([7, 0], [0])

    trainer = ppo(TWO, dataset=ROWS, reward_model=model, reward_processing_classes=letters(model_max_length=6))

    expected = model(letters()("w5 w7", return_tensors="pt").input_ids).logits.item()
    assert rollouts[0].scores[0].item() == pytest.approx(expected, abs=1e-5)
    assert tiny.logged(trainer, "rewards/reward_model/cut_rate") == [0.5] and "1 of 2 texts" in caplog.text


def test_a_chat_reward_model_reads_its_own_template_and_is_centred_in_it(answer_with, rollouts):
    tokenizer, model = (
        letters(chat_template="{% for m in messages %}1{{ m.content }}0{% endfor %}"),
        classifier("llama"),
    )
    reference = [{"prompt": CHAT, "completion": [{"role": "assistant", "content": "w9"}]}]
    answer_with([7, 0], [9, 0])

    options = {"reward_processing_classes": tokenizer, "reference_dataset": Dataset.from_list(reference)}
    ppo(TWO, dataset=[{"prompt": CHAT}], reward_model=model, **options)

    ids = (
        tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids for text in ("1w401w70", "1w401w90")
    )
    ours, centre = (model(row).logits.item() for row in ids)
    assert rollouts[0].scores.tolist() == pytest.approx([ours - centre, 0], abs=1e-5)


def test_a_saved_model_brings_its_tokenizer_and_a_loaded_one_must_declare_it():
    tiny.scorer("llama", pad_token_id=0).save_pretrained("other")  # large enough to misread the policy's ids
    letters().save_pretrained("other")
    loaded = AutoModelForSequenceClassification.from_pretrained("other")

    with pytest.raises(UserError, match="another vocabulary"):
        ppo(reward_model=loaded)

    assert same_weights(ppo(reward_model="other"), ppo(reward_model=loaded, reward_processing_classes=[letters()]))


def test_the_shortest_call_makes_its_own_reference_and_critic():
    args = PPOConfig(**tiny.QUIET, max_steps=1, response_length=4)
    trainer = PPOTrainer(args, tiny.tokenizer(), tiny.policy(), reward_funcs=tokens_in, train_dataset=["w4 w5"])

    assert trainer.reward_model is None and not token_values(trainer.value_model, Sequences.of([[4]], [[5]])).any()
    assert trainer.train().global_step == 1


@pytest.mark.parametrize("quantization", [None, "4bit"])
def test_without_a_reward_model_an_adapters_critic_shares_its_backbone_and_reloads(quantization):
    tiny.policy().save_pretrained("base")
    backbone, sequences = Backbone("base", quantization=quantization), Sequences.of([[4, 5]], [[6, 0]])
    policy = backbone.policy()
    for weight in (weight for name, weight in policy.named_parameters() if "lora_B" in name):
        weight.data.normal_(std=0.1)
    start, ids = (
        tiny.trainer("ppo", policy, reward_model=tokens_in).value_model,
        torch.tensor([[4, 5]], device=tiny.DEVICE),
    )
    assert_close(start.gpt_neox(ids).last_hidden_state, policy.gpt_neox(ids).last_hidden_state)

    trainer = ppo({"max_steps": 2}, model=policy, reward_model=tokens_in)
    trainer.save_model()

    frozen = [
        {w.data_ptr() for w in m.gpt_neox.parameters() if not w.requires_grad} for m in (policy, trainer.value_model)
    ]
    values = token_values(trainer.value_model, sequences)
    assert frozen[0] == frozen[1] and values.any()
    assert_close(token_values(backbone.reward_model("out/critic"), sequences), values)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, lambda: {"reward_model": None}, "needs a reward"),
        ({}, lambda: {"reward_model": 3}, "not 3"),
        ({"reward_weights": [1, 2]}, dict, "2 entries for 1 rewards"),
        ({"reward_weights": [0]}, dict, "nothing to learn"),
        ({}, lambda: {"reward_model": classifier("bert")}, "`reward_processing_classes`"),
        ({}, lambda: {"reward_model": tokens_in, "reward_processing_classes": letters()}, "is a function"),
        ({}, lambda: {"reward_model": tiny.policy(), "reward_processing_classes": letters()}, "sequence classifier"),
        ({}, lambda: {"reward_model": tokens_in, "reference_dataset": tiny.completions()}, "there is none"),
    ],
)
def test_unfit_rewards_are_refused_at_construction(settings, arguments, message):
    with pytest.raises(UserError, match=message):
        tiny.trainer("ppo", settings=settings, **arguments())


def test_a_response_that_goes_on_with_a_begun_turn_is_one_message_to_a_chat_reward_model(answer_with, rollouts):
    tokenizer, model = (
        letters(chat_template="{% for m in messages %}1{{ m.content }}0{% endfor %}"),
        classifier("llama"),
    )
    answer_with([7, 0], [7, 0])

    begun = [{"prompt": [*CHAT, {"role": "assistant", "content": "w9 "}]}]
    ppo(TWO, dataset=begun, reward_model=model, reward_processing_classes=tokenizer)

    ids = tokenizer("1w401w9 w70", add_special_tokens=False, return_tensors="pt").input_ids
    assert rollouts[0].scores[0].item() == pytest.approx(model(ids).logits.item(), abs=1e-5)


def test_a_special_token_spelled_out_in_a_text_stays_text():
    rows = Reader(classifier("llama"), letters()).encode(["w<e>"], ["w"])[0]

    assert rows.prompts[0] + rows.completions[0] == (2, 3, 3, 1)  # these letters have no ids


def with_added_turn_token():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <turn> {% endfor %}"
    return {"processing_class": tokenizer, "model": tiny.policy(vocab_size=25), "dataset": [CHAT]}


@pytest.mark.parametrize("given", [str, AutoModelForSequenceClassification.from_pretrained], ids=["folder", "object"])
def test_a_reward_model_that_lacks_an_added_chat_token_reads_text(given, answer_with, rollouts):
    (model := tiny.scorer()).save_pretrained("older")
    (tokenizer := tiny.tokenizer()).save_pretrained("older")
    answer_with([7, 0], [7, 0])

    ppo(TWO, reward_model=given("older"), **with_added_turn_token())

    messages = [*CHAT, {"role": "assistant", "content": "w7"}]
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)["input_ids"]
    assert rollouts[0].scores[0].item() == pytest.approx(model(ids).logits.item(), abs=1e-5)


def test_the_critic_does_not_start_as_a_reward_that_counts_against_the_policy():
    penalty, reward = tiny.scorer(seed=1), tiny.scorer(seed=2)

    trainer = tiny.trainer("ppo", settings={"reward_weights": [-1, 1]}, reward_model=[penalty, reward])

    assert torch.equal(trainer.value_model.score.weight, reward.score.weight)


@pytest.mark.parametrize(("score", "unended"), [(-5.0, -6), (0.0, -1)])
def test_a_response_that_does_not_end_scores_below_a_functions_scores(score, unended, answer_with, rollouts):
    answer_with([7, 0], [8, 8])

    ppo(TWO | {"missing_eos_score": -1.0}, reward_model=lambda completions: [score] * 2)

    assert rollouts[0].scores.tolist() == [score, unended]


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["granite", "cohere"])
@pytest.mark.parametrize("wrap", [lambda model: model, tiny.adapted])
def test_a_decoder_without_a_classifier_class_gets_a_critic_that_resumes(architecture, wrap):
    settings = {"max_steps": 2, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1}
    unbroken = tiny.trained("ppo", wrap(tiny.policy(architecture)), settings=settings, reward_model=tokens_in)
    resumed = tiny.trainer("ppo", wrap(tiny.policy(architecture)), settings=settings, reward_model=tokens_in)

    resumed.train("out/checkpoint-1")

    assert same_weights(unbroken, resumed) and token_values(resumed.value_model, Sequences.of([[4]], [[5]])).any()


def test_models_may_be_named_by_their_folders():
    for folder, model in (("policy", tiny.policy()), ("critic", tiny.scorer())):
        model.save_pretrained(folder)

    assert same_weights(ppo(model="policy", ref_model="policy", value_model="critic"), ppo())


def test_an_optimizer_that_would_not_train_a_role_is_refused():
    def build(**arguments):
        optimizer = torch.optim.SGD((policy := tiny.policy()).parameters(), lr=0.1)
        return tiny.trainer("ppo", policy, value_model=tiny.scorer(), optimizers=(optimizer, None), **arguments)

    with pytest.raises(UserError, match="none of the policy's trainable weights"):
        build(peft_config=LoraConfig(r=2, target_modules="all-linear"))
    with pytest.raises(UserError, match="none of the critic's trainable weights"):
        build()
