"""LoRA and quantised weights, from Python."""

import shutil

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, load_peft_weights
from tiny import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from trl_tldr import Backbone, load_policy, load_reward_model
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import scores, token_logprobs
from trl_tldr.models.devices import onloaded
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.quantization import keep_4bit_trainable

bitsandbytes = pytest.importorskip("bitsandbytes")

every_mode = pytest.mark.parametrize("quantization", [None, "8bit", "4bit"])
SEQUENCES = Sequences.of([(2, 3, 4), (2, 3, 4), (5, 6)], [(7, 8), (9,), (10, 11, 12)])
PPO = {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "num_ppo_epochs": 2, "kl_estimator": "k3"}


@pytest.fixture
def saved():
    """A base model, and adapters of it that change its outputs."""
    tiny.policy().save_pretrained("base")
    tiny.adapted(AutoModelForCausalLM.from_pretrained("base")).save_pretrained("sft")
    tiny.adapted(AutoModelForSequenceClassification.from_pretrained("base", num_labels=1), 3).save_pretrained("reward")


def logprobs(model):
    return token_logprobs(model, SEQUENCES, SEQUENCES.mask()).detach()


def roles(trainer):
    return [trainer.policy_model, trainer.ref_model, trainer.reward_model, trainer.value_model]


def backbones(models):
    """How many distinct sets of frozen weights they hold."""
    frozen = ({w.data_ptr() for n, w in model.gpt_neox.named_parameters() if "lora_" not in n} for model in models)
    return len(set(map(frozenset, frozen)))


@every_mode
def test_shared_backbone_ppo_gives_the_gradients_of_four_separate_models(saved, quantization, monkeypatch, layout):
    backbone, shared, separate = Backbone("base", quantization=quantization), tiny.Gradients(), tiny.Gradients()
    models = {"model": backbone.policy("sft"), "reward_model": backbone.reward_model("reward")}
    one = tiny.trained("ppo", settings=PPO | {"gradient_checkpointing": True}, callbacks=[shared], **models)

    monkeypatch.setattr("trl_tldr.trainers.ppo.roles.share_backbone", lambda *_: False)
    models = {role: Backbone("base", quantization=quantization).policy("sft") for role in ("model", "ref_model")}
    for role in ("reward_model", "value_model"):
        models[role] = Backbone("base", quantization=quantization).reward_model("reward")
    four = tiny.trained("ppo", settings=PPO | {"gradient_checkpointing": False}, callbacks=[separate], **models)

    assert (backbones(roles(one)), backbones(roles(four))) == (1, 4)
    assert one.policy_model.is_gradient_checkpointing and one.value_model.is_gradient_checkpointing
    assert len(shared.steps) == 4 and all(gradient.any() for gradient in shared.steps[0].values())
    assert_close(shared.steps, separate.steps, atol=1e-5, rtol=1e-4)
    assert tiny.logged(one, "objective/kl")[0] == 0 < tiny.logged(one, "objective/kl")[1]
    assert_close(logprobs(one.ref_model), logprobs(backbone.policy("sft")))
    assert_close(scores(one.reward_model, SEQUENCES), scores(backbone.reward_model("reward"), SEQUENCES))


def test_roles_over_a_backbone_equal_plain_pefts(saved):
    backbone = Backbone("sft")
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "sft")
    scorer = PeftModel.from_pretrained(
        AutoModelForSequenceClassification.from_pretrained("base", num_labels=1), "reward"
    )
    started = backbone.reward_model("sft", new_head=True)
    ids = torch.tensor([[2, 3, 4, 5]], device=tiny.DEVICE)

    assert_close(backbone.policy("sft")(ids).logits, policy(ids.cpu()).logits)
    assert_close(backbone.reward_model("reward")(ids).logits, scorer(ids.cpu()).logits)
    assert_close(backbone.policy()(ids).logits, tiny.policy()(ids).logits)
    assert_close(started.gpt_neox(ids).last_hidden_state, policy.gpt_neox(ids).last_hidden_state)
    assert all("lora_" in name or "score" in name for name, w in started.named_parameters() if w.requires_grad)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_ppo_keeps_one_of_several_equal_backbones_that_the_user_loaded(saved, bits):
    def base(auto_class):
        options = {"quantization_config": BitsAndBytesConfig(**{f"load_in_{bits}bit": True})} if bits else {}
        return auto_class.from_pretrained("base", num_labels=1, **options)

    reward_model, apart = (PeftModel.from_pretrained(base(AutoModelForSequenceClassification), "reward") for _ in "ab")
    keep_4bit_trainable(apart)  # with AVX-512, bitsandbytes would repack it for a kernel that needs wider layers
    before = scores(apart, SEQUENCES)
    policy = PeftModel.from_pretrained(base(AutoModelForCausalLM), "sft", is_trainable=True)

    trainer = tiny.trained("ppo", policy, settings=PPO, reward_model=reward_model)

    assert backbones(roles(trainer)) == 1
    assert_close(scores(reward_model, SEQUENCES), before)


def test_models_on_another_base_are_held_separately_with_a_warning(saved, caplog):
    tiny.scorer(seed=7).save_pretrained("foreign")
    backbone = Backbone("base")

    trainer = tiny.trained("ppo", backbone.policy("sft"), settings=PPO, reward_model=backbone.reward_model("foreign"))

    assert "loaded separately" in caplog.text and "held separately" in caplog.text
    assert backbones(roles(trainer)) == 2
    assert_close(scores(trainer.reward_model, SEQUENCES), scores(tiny.scorer(seed=7), SEQUENCES))
    assert not trainer.value_model.get_input_embeddings().weight.requires_grad


def test_an_adapter_whose_base_has_moved_goes_onto_the_backbone(saved):
    expected = logprobs(policy := Backbone("base").policy("sft"))
    policy.save_pretrained("again")
    shutil.move("base", "moved")

    assert_close(logprobs(Backbone("moved").policy("again")), expected)


def test_8bit_layers_compute_with_their_unpacked_weights_whatever_the_batch_or_mode(saved):
    model, plain = load_policy("base", quantization="8bit"), tiny.policy()
    for name, layer in plain.gpt_neox.named_modules():
        if isinstance(layer, torch.nn.Linear):
            stored = model.gpt_neox.get_submodule(name).weight
            assert isinstance(stored, bitsandbytes.nn.Int8Params) and stored.dtype == torch.int8
            unpacked = bitsandbytes.functional.int8_vectorwise_dequant(stored.data, stored.SCB)
            assert (unpacked - layer.weight).abs().max() < layer.weight.abs().max() / 200
            layer.weight.data = unpacked
    inputs = [(9 * torch.randn(2, 5, 16, generator=torch.manual_seed(0))).requires_grad_() for _ in range(2)]

    for candidate, embedded in zip((model, plain), inputs, strict=True):
        candidate(inputs_embeds=embedded.to(candidate.device)).logits.square().sum().backward()

    assert_close(inputs[0].grad, inputs[1].grad, atol=1e-4, rtol=1e-4)
    assert_close(logprobs(model.eval()), logprobs(plain), atol=1e-5, rtol=1e-5)
    assert_close(logprobs(model.train()), logprobs(plain), atol=1e-5, rtol=1e-5)


def test_4bit_weights_are_not_repacked_for_a_kernel_without_gradients(saved, monkeypatch):
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    policy = Backbone("base", quantization="4bit").policy("sft")

    with torch.no_grad():
        logprobs(policy.eval())
    token_logprobs(policy.train(), SEQUENCES, SEQUENCES.mask()).sum().backward()

    assert all(weight.grad.any() for weight in policy.parameters() if weight.requires_grad)


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "ppo"])
def test_over_bf16_and_quantised_weights_only_fp32_adapters_train_and_the_pad_token_adds_nothing(stage, caplog):
    tiny.policy(vocab_size=32).save_pretrained("base")
    backbone = Backbone("base", quantization="8bit", dtype=torch.bfloat16, lora=LoraConfig(r=2))
    models = {"dpo": {"ref_model": None}, "ppo": {"reward_model": backbone.reward_model()}}.get(stage, {})
    model = backbone.reward_model() if stage == "reward" else backbone.policy()
    settings = {
        "bf16": True,
        "max_steps": 1,
        "global_batch_size": 4,
        "learning_rate": 1e-2,
        "optim": "paged_adamw_8bit",
    }
    before = tiny.weights(model)

    trainer = tiny.trained(
        stage, model, settings=settings, paper=True, processing_class=tiny.tokenizer("<eos>"), **models
    )
    trainer.save_model()

    moved = [name for name, weight in tiny.weights(model).items() if name in before and not weight.equal(before[name])]
    assert moved and all("lora_" in name or "score" in name for name in moved)
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}
    assert trainer.processing_class.pad_token == "[PAD]" and "vanish" not in caplog.text
    assert not [name for name in load_peft_weights("out") if "embed" in name or "lm_head" in name]


def test_dpos_reference_is_the_sft_adapter_also_after_a_resume(saved):
    def train(checkpoint=None, **models):
        settings = {"max_steps": 3, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1}
        trainer = tiny.trainer("dpo", Backbone("base").policy("sft"), settings=settings, **models)
        trainer.train(checkpoint)
        return logprobs(trainer.model)

    against_merged = train(ref_model=load_policy("sft").merge_and_unload())

    assert_close(train(ref_model=None), against_merged, atol=1e-3, rtol=0)
    assert_close(train("out/checkpoint-1", ref_model=None), against_merged, atol=1e-3, rtol=0)
    assert (against_merged - logprobs(load_policy("sft"))).abs().max() > 0.1


def test_a_visiting_model_goes_home_even_after_an_error(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: tensor.clone())
    model = tiny.policy()
    home = [weight.data_ptr() for weight in model.parameters()]

    with pytest.raises(KeyError), onloaded(model, torch.device("cpu")):
        assert set(home).isdisjoint(weight.data_ptr() for weight in model.parameters())
        raise KeyError

    assert [weight.data_ptr() for weight in model.parameters()] == home


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Backbone("base", quantization="2bit"), "must be '8bit', '4bit' or None"),
        (lambda: Backbone("base", lora=LoraConfig(target_modules=["absent"])).policy(), "LoRA does not fit"),
        (lambda: Backbone("base").reward_model("sft"), "not a trained reward model"),
        (lambda: Backbone("base").policy("reward"), "is a reward model"),
        (lambda: load_policy("reward"), "is a reward model"),
        (lambda: tiny.trainer("ppo", load_policy("sft")), "no trainable weights"),
        (
            lambda: tiny.trainer("ppo", Backbone("base").policy(), settings={"offload_frozen_models": True}),
            "cannot move",
        ),
    ],
)
def test_mistakes_are_refused(saved, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_a_quantised_reward_model_without_an_adapter_cannot_become_the_critic():
    tiny.scorer().save_pretrained("reward")

    with pytest.raises(UserError, match="cannot train"):
        tiny.trainer("ppo", reward_model=load_reward_model("reward", quantization="8bit"))


@pytest.mark.parametrize("quantization", ["8bit", "4bit"])
def test_under_autocast_a_quantised_layer_answers_fp32_inputs_in_half_precision(saved, quantization):
    layer = (
        Backbone("base", quantization=quantization, dtype=torch.bfloat16).policy().gpt_neox.layers[0].mlp.dense_h_to_4h
    )

    with torch.autocast(tiny.DEVICE.type, torch.bfloat16):
        assert layer(torch.ones(1, 3, 16, device=tiny.DEVICE)).dtype == torch.bfloat16


@pytest.mark.parametrize("offloads", [False, True])
def test_an_offloaded_reference_shares_nothing_with_a_partly_frozen_policy(offloads):
    policy = tiny.policy()
    table = policy.get_input_embeddings().requires_grad_(False).weight

    trainer = tiny.trainer("ppo", policy, settings={"offload_frozen_models": offloads})

    assert (trainer.ref_model.get_input_embeddings().weight is table) != offloads
