"""Whole runs with LoRA and quantised weights, `export`, and the paper's checkpoints."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tiny_runs import rows, stages
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from trl_tldr import PPOTrainer, load_policy, load_reward_model
from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import scores
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.context.context import Context

STAGES = ("sft", "reward", "ppo", "dpo")
IDS = torch.tensor([[5, 6, 7, 8, 0]])
SEQUENCE = Sequences.of([(5, 6)], [(7, 8, 0)])


def adapters(folder):
    return {stage: Path(folder, stage, "adapter_model.safetensors").read_bytes() for stage in STAGES}


def plain_peft(base, folder):
    auto_class = AutoModelForSequenceClassification if folder.name == "reward" else AutoModelForCausalLM
    return PeftModel.from_pretrained(auto_class.from_pretrained(base, num_labels=1), folder)


def test_saved_rows_agree_with_plain_peft(original, with_lora):
    run, offset = with_lora / "run", stages(with_lora / "run")["reward"]["score_offset"]
    reward, dpo, sft = (plain_peft(original / "base", run / stage) for stage in ("reward", "dpo", "sft"))
    tokenizer = AutoTokenizer.from_pretrained(run / "ppo")

    for pair in rows(run / "eval/pairs.jsonl"):
        ids, length = torch.tensor([tokenizer.encode(pair["prompt"] + pair["chosen"] + "<eos>")]), pair["tokens"][0]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - length, -100)
        gap = length * (sft(ids, labels=labels).loss - dpo(ids, labels=labels).loss).item()
        assert pair["reward"][0] == pytest.approx(reward(ids).logits.item() - offset, abs=1e-4)
        assert pair["dpo"][0] == pytest.approx(0.05 * gap, abs=1e-4) and gap != 0
    assert len(set(adapters(run).values())) == 4
    assert not list(run.rglob("model.safetensors")) and not (run / "dpo/ref").exists()


@pytest.mark.parametrize("bits", ["8bit", pytest.param("4bit", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_quantised_run_interrupted_for_lack_of_memory_goes_on_to_the_unbroken_one(recipe, bits, monkeypatch, capsys):
    def second_rollout_fails(self, *inputs, step=PPOTrainer.training_step):
        if self.state.global_step == 1:
            torch.empty(2**50, dtype=torch.uint8)
        return step(self, *inputs)

    command = ["run", "tiny.yaml", "--quantization", bits, "--trainer.optim", "adamw_8bit"]
    assert main([*command, "--output_dir", "unbroken"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(PPOTrainer, "training_step", second_rollout_fails)
        assert main(command) == 1
    printed = capsys.readouterr().err

    assert "ppo ran out of memory" in printed and "so is run/ppo/checkpoint-1" in printed and "Traceback" not in printed
    assert main([*command, "--ppo.max_cache_tokens", "100000"]) == 0
    assert adapters("run") == adapters("unbroken")
    assert stages()["eval"]["policies"]["ppo"]["kl"] > 0
    assert main(["summarize", "run", "--post", "My cat sings."]) == 0


@pytest.mark.long
def test_no_stage_keeps_the_models_of_an_earlier_one(recipe, monkeypatch):
    def count_first(context, *arguments, working_on=Context.working_on):
        alive.append(sum(type(item).__name__ == "GPTNeoXModel" for item in gc.get_objects()))
        return working_on(context, *arguments)

    alive = []
    gc.collect()
    monkeypatch.setattr(Context, "working_on", count_first)

    assert main(["run", "tiny.yaml", "--lora"]) == 0
    assert alive == [alive[0]] * 5


@pytest.mark.long
def test_from_takes_adapters_and_whole_models_with_and_without_lora(original, with_lora, recipe, capsys):
    def given(folder):
        return [word for stage in ("sft", "reward") for word in (f"--{stage}.from", str(folder / "run" / stage))]

    assert main(["ppo", "tiny.yaml", *given(with_lora), "--lora.r", "4", "--output_dir", "same"]) == 0
    assert "separately" not in capsys.readouterr().err
    assert main(["run", "tiny.yaml", *given(original), "--lora", "--output_dir", "whole", "--stages", "ppo,eval"]) == 0
    assert "loaded separately" in capsys.readouterr().err
    assert main(["run", "tiny.yaml", *given(with_lora)[:2], "--output_dir", "merged", "--stages", "reward,dpo"]) == 0

    assert Path("same/ppo/adapter_model.safetensors").read_bytes() == adapters(with_lora / "run")["ppo"]
    assert_close(*(stages(run)["eval"]["policies"]["sft"] for run in ("whole", original / "run")), atol=1e-5, rtol=0)
    assert Path("merged/dpo/model.safetensors").is_file() and Path("merged/reward/model.safetensors").is_file()
    assert main(["ppo", "tiny.yaml", *given(with_lora), "--lora.r", "8"]) == 2
    assert "has `r` 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (["--lora.r", "8"], "`lora.r` was 4 and is now 8"),
        (["--lora", "null"], "`lora` was true"),
        (["--quantization", "8bit"], "`quantization` was the default"),
        (["--output_dir", "new", "--lora.lora_dropout", "0.1"], "would turn `lora.lora_dropout` off"),
        (["--output_dir", "new", "--ppo.offload_frozen_models"], "cannot move"),
        (["--output_dir", "new", "--quantization", "8bit", "--ppo.use_vllm"], "vLLM cannot take a policy's 8-bit"),
    ],
)
def test_what_lora_cannot_do_is_refused_before_training(with_lora, override, message, capsys):
    shutil.copytree(with_lora, ".", dirs_exist_ok=True)

    assert main(["run", "tiny.yaml", *override]) == 2
    assert message in capsys.readouterr().err and not Path("new").exists()


@pytest.mark.parametrize("stage", ["ppo", "reward"])
def test_export_gives_a_plain_model_with_the_adapters_outputs(original, with_lora, stage, capsys):
    source = with_lora / "run" / stage

    assert main(["export", str(source), "plain"]) == 0

    model = (AutoModelForSequenceClassification if stage == "reward" else AutoModelForCausalLM).from_pretrained("plain")
    assert_close(model(IDS).logits, plain_peft(original / "base", source)(IDS).logits, atol=1e-4, rtol=0)
    assert getattr(model.config, "score_offset", None) == stages(with_lora / "run")[stage].get("score_offset")
    assert AutoTokenizer.from_pretrained("plain").pad_token == "[PAD]" and not list(Path("plain").glob("adapter*"))
    assert main(["export", str(source), "plain"]) == 2 == main(["export", str(source.parent), "other"])
    assert "not empty" in capsys.readouterr().err and sorted(Path().iterdir()) == [Path("plain")]


def save_as_the_paper_did(original, shards=1):
    """Pickles, with the buffers that transformers saved at the time. Returns the reward model's own output for IDS."""
    for name in ("sft", "reward"):
        shutil.copytree(original / "run/sft", name, ignore=shutil.ignore_patterns("*.safetensors", "stage.json"))
    policy = {
        k.replace("lm_head", "embed_out"): v for k, v in load_policy(str(original / "run/sft")).state_dict().items()
    }
    torch.save(policy, "sft/pytorch_model.bin")

    body, head = AutoModel.from_pretrained(original / "run/reward"), torch.nn.Linear(16, 1)
    weights = {f"lm_backbone.{name}": weight.bfloat16() for name, weight in body.state_dict().items()}
    body.load_state_dict({name: weight.bfloat16() for name, weight in body.state_dict().items()})
    weights |= {f"scalar_head.{name}": weight for name, weight in head.state_dict().items()}
    weights["lm_backbone.layers.0.attention.masked_bias"] = torch.tensor(-1e9)
    files = (
        [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    )
    places = {name: files[number % shards] for number, name in enumerate(weights)}
    for file in files:
        torch.save({name: weights[name] for name in weights if places[name] == file}, f"reward/{file}")
    if shards > 1:
        Path("reward/pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    base_config = json.loads(Path("sft/config.json").read_text())
    rope = base_config.pop("rope_parameters")
    base_config |= {
        "rotary_pct": rope["partial_rotary_factor"],
        "rotary_emb_base": rope["rope_theta"],
        "torch_dtype": "float16",
    }
    config = {"architectures": ["ScalarModel"], "base_config": base_config, "base_model": "models/absent", "bias": 1.5}
    Path("reward/config.json").write_text(json.dumps(config | {"hidden_size": 16, "torch_dtype": "bfloat16"}))
    return head(body(IDS).last_hidden_state[0, -1]).item() - 1.5


@pytest.mark.parametrize("shards", [1, 2])
def test_the_papers_reward_model_gives_its_own_centred_score(original, shards):
    expected = save_as_the_paper_did(original, shards)

    assert main(["export", "reward", "plain"]) == 0

    plain = AutoModelForSequenceClassification.from_pretrained("plain")
    assert scores(load_reward_model("reward"), SEQUENCE).item() == pytest.approx(expected, abs=1e-5)
    assert plain(IDS).logits.item() - plain.config.score_offset == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("mode", [[], ["--quantization", "8bit"]])
def test_ppo_starts_from_the_papers_checkpoints_and_keeps_their_offset(original, recipe, mode):
    save_as_the_paper_did(original)

    assert main(["ppo", "tiny.yaml", "--sft.from", "sft", "--reward.from", "reward", *mode]) == 0

    assert stages()["reward"]["score_offset"] == load_reward_model("reward").config.score_offset
    assert_close(load_policy("sft")(IDS).logits, load_policy(str(original / "run/sft"))(IDS).logits)
    assert scores(load_reward_model("run/ppo/critic"), SEQUENCE).isfinite()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(("name", "load"), [("sft", load_policy), ("reward", load_reward_model)])
def test_code_in_a_pickle_is_never_run(original, name, load):
    save_as_the_paper_did(original)
    torch.save({"weight": Trap()}, f"{name}/pytorch_model.bin")

    with pytest.raises(UserError, match="never run"):
        load(name)
    assert not Path("sprung").exists()
