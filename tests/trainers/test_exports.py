"""What a saved or exported model has beside its weights: its stop tokens, generation config, prompt and card."""

import json
from pathlib import Path

import pytest
import tiny
import tiny_chat
import torch
import trl
import yaml
from datasets import Dataset
from peft import LoraConfig
from tiny import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from trl_tldr import load_policy
from trl_tldr.cli import main
from trl_tldr.errors import UserError

STEP = {"max_steps": 1, "learning_rate": 1e-2, "gradient_checkpointing": False}
SYSTEM = 'Say "{{ less }}" %} \\n\n🙂 <b>'


def lora():
    return LoraConfig(r=2, task_type="CAUSAL_LM")


def export(source="out"):
    assert main(["export", source, "plain"]) == 0
    return AutoModelForCausalLM.from_pretrained("plain"), AutoTokenizer.from_pretrained("plain")


def stops(model):
    listed = model.generation_config.eos_token_id
    return set(listed) if isinstance(listed, list) else {listed}


def chats(stage):
    rows = tiny_chat.pairs(8)
    if stage == "sft":
        rows = [{"messages": row["prompt"] + row["chosen"]} for row in rows]
    return Dataset.from_list([{"prompt": row["prompt"]} for row in rows] if stage == "ppo" else rows)


@pytest.mark.parametrize("stage", ["sft", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dpo", "ppo"))])
@pytest.mark.parametrize("is_adapted", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_chat_model_stops_at_the_end_of_its_turn_and_its_cards_show_a_chat(stage, is_adapted):
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat.save_model("base"))
    arguments = {"sft": {}, "dpo": {"ref_model": None}, "ppo": {"reward_model": lambda completions: [1.0] * 8}}[stage]
    arguments |= {"peft_config": lora()} if is_adapted else {}
    trainer = tiny.trainer(stage, load_policy("base"), chats(stage), processing_class=tokenizer, **arguments)
    trainer.save_model()
    trainer.create_model_card()

    model, _ = export()

    assert stops(model) == stops(load_policy("out")) == {0, tokenizer.convert_tokens_to_ids(tiny_chat.END)}
    card = Path("plain/README.md").read_text()
    assert "apply_chat_template" in card and "apply_chat_template" in Path("out/README.md").read_text()
    assert "PeftModel" not in card and "name = 'plain'" in card and str(Path.cwd()) not in card


def test_a_text_model_keeps_ppos_own_stop_token_and_its_card_shows_text():
    tiny.trainer("ppo", settings={"stop_token_id": 7}).save_model()

    assert stops(export()[0]) == {tiny.EOS, 7}
    assert "apply_chat_template" not in Path("plain/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("quantization", [None, "4bit"])
def test_lora_with_a_borrowed_template_exports_its_new_tokens(is_tied, quantization):
    own = tiny_chat.tokenizer(template=None, specials=())
    own.save_pretrained("base")
    tiny.policy("llama", vocab_size=len(own), pad_token_id=None, tie_word_embeddings=is_tied).save_pretrained("base")
    tiny_chat.tokenizer(eos=tiny_chat.END).save_pretrained("lender")
    base, adapter = load_policy("base", quantization=quantization), lora()
    settings = STEP | {"chat_template_path": "lender"}
    if is_tied:  # as the refusal advises
        with pytest.raises(UserError, match="clone_chat_template"):
            tiny.trainer("sft", base, chats("sft"), settings=settings, processing_class=own, peft_config=adapter)
        base, own = load_policy("base", quantization=quantization), AutoTokenizer.from_pretrained("base")
        base, own, added = trl.clone_chat_template(base, own, "lender")
        adapter, settings = LoraConfig(r=2, task_type="CAUSAL_LM", trainable_token_indices=added), STEP
    trainer = tiny.trained("sft", base, chats("sft"), settings=settings, processing_class=own, peft_config=adapter)
    trainer.save_model()

    model, tokenizer = export()

    assert tokenizer.convert_tokens_to_ids(tiny_chat.END) in stops(model)
    ids = torch.arange(len(tokenizer))[None, -20:]
    assert_close(model(ids).logits, trainer.model.eval()(ids.to(tiny.DEVICE)).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_runs_export_has_its_borrowed_template_system_prompt_and_variables():
    tiny_chat.save_model("base", template=None)
    Path("chat.jinja").write_text(tiny_chat.TEMPLATE)
    answers = [{"messages": row["prompt"] + row["chosen"]} for row in tiny_chat.pairs(12)]
    data = {"completions": tiny_chat.write("chats", train=answers[:8], validation=answers[8:])}
    data |= {"chat_template": "chat.jinja", "system_prompt": SYSTEM, "chat_template_kwargs": {"enable_thinking": False}}
    recipe = {"model": "base", "output_dir": "run", "lora": {"r": 2}, "data": data}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | {"sft": {"max_steps": 1, "global_batch_size": 4}}))
    assert main(["run", "recipe.yaml", "--stages=sft"]) == 0

    model, tokenizer = export("run/sft")

    def rendered(*first, **variables):
        messages = [*first, *tiny_chat.said("Hi")]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)

    asked = "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert rendered() == f"<|im_start|>system\n{SYSTEM}{asked}Now: "
    assert rendered({"role": "system", "content": "Mine"}, enable_thinking=True) == f"<|im_start|>system\nMine{asked}"
    assert tokenizer.convert_tokens_to_ids(tiny_chat.END) in stops(model)
    card = Path("plain/README.md").read_text()
    assert "## Recipe" in card and "PeftModel" not in card
    exec(card.split("```python\n")[1].split("```")[0], seen := {})
    assert seen["messages"][0] == {"role": "system", "content": SYSTEM}


@pytest.mark.parametrize("stage", ["dpo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sft", "ppo"))])
@pytest.mark.parametrize("is_adapted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_settings_that_generate_would_not_use_are_saved_as_they_are(stage, is_adapted):
    unused = {"temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0}
    tiny.policy("llama").save_pretrained("base")
    Path("base/generation_config.json").write_text(json.dumps(unused | {"eos_token_id": tiny.EOS}))
    arguments = {"peft_config": lora()} if is_adapted else {}
    settings = STEP | {"save_strategy": "steps", "save_steps": 1}

    tiny.trained(stage, load_policy("base"), settings=settings, **arguments).save_model()

    for config in (GenerationConfig.from_pretrained("out/checkpoint-1"), export()[0].generation_config):
        assert {name: getattr(config, name) for name in unused} == unused and not config.do_sample


def test_a_generation_config_that_would_not_load_is_refused_before_training():
    model = tiny.policy()
    model.generation_config.max_new_tokens = 0

    with pytest.raises(UserError, match="max_new_tokens"):
        tiny.trainer("sft", model)


def test_the_card_of_an_adapter_from_elsewhere_claims_no_training():
    for part in (tiny.policy(), tiny.tokenizer()):
        part.save_pretrained("base")
    tiny.adapted(load_policy("base")).save_pretrained("out")

    export()

    card = Path("plain/README.md").read_text()
    assert "AutoModelForCausalLM.from_pretrained(name" in card and "trained" not in card.replace("pretrained", "")
