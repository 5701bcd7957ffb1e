"""Whole runs through the command line, with a tiny model."""

import io
import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tiny_runs import SAMPLE, rows, save_base_model, stages
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import trl_tldr
from trl_tldr import PPOTrainer
from trl_tldr.cli import main
from trl_tldr.evaluation import generation
from trl_tldr.models import scoring
from trl_tldr.models.generation.sampler import Response


def saved_weights(folder):
    return {stage: Path(folder, stage, "model.safetensors").read_bytes() for stage in ("sft", "reward", "ppo", "dpo")}


def test_saved_rows_and_figures_agree_with_plain_transformers(finished):
    tokenizer, reward = (
        AutoTokenizer.from_pretrained("run/ppo"),
        AutoModelForSequenceClassification.from_pretrained("run/reward"),
    )
    policies = [AutoModelForCausalLM.from_pretrained(f"run/{name}") for name in ("dpo", "sft")]
    pairs, figures = rows("run/eval/pairs.jsonl"), stages()["eval"]

    for pair in pairs:
        for side, name in enumerate(("chosen", "rejected")):
            ids, length = torch.tensor([tokenizer.encode(pair["prompt"] + pair[name] + "<eos>")]), pair["tokens"][side]
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - length, -100)
            dpo, sft = (-length * policy(ids, labels=labels).loss.item() for policy in policies)
            assert pair["reward"][side] == pytest.approx(
                reward(ids).logits.item() - reward.config.score_offset, abs=1e-4
            )
            assert pair["dpo"][side] == pytest.approx(0.05 * (dpo - sft), abs=1e-4)

    assert all(policy.config.use_cache for policy in policies)
    assert tokenizer.pad_token == "[PAD]" and len(pairs) == 6
    assert figures["preferences"]["longer_wins"]["accuracy"] == fmean(p["tokens"][0] > p["tokens"][1] for p in pairs)
    for name in ("sft", "ppo", "dpo"):
        samples = rows(f"run/eval/samples-{name}.jsonl")
        assert figures["policies"][name]["score"] == fmean(sample["score"] for sample in samples)
        assert len(samples) == 6 and max(sample["tokens"] for sample in samples) == 8
    assert figures["policies"]["ppo"]["kl"] > 0 == figures["policies"]["sft"]["kl"]


def test_summary_accounts_for_every_stage(finished):
    summary = json.loads(Path("run/summary.json").read_text())

    assert summary["format"] == 1 and {"trl_tldr", "trl", "transformers"} <= summary["versions"].keys()
    assert list(summary["stages"]) == ["sft", "reward", "ppo", "dpo", "eval"]
    assert [summary["stages"]["sft"]["data"]["train"][count] for count in ("read", "kept", "used")] == [64, 64, 8]
    assert summary["stages"]["ppo"]["episodes"] == 8
    assert not list(Path("run").glob("*/checkpoint-*"))


@pytest.mark.parametrize("name", ["tiny.yaml", "run/recipe.yaml"])
def test_second_run_skips_everything_and_prints_the_table(finished, name, capsys):
    before = stages()

    assert main(["run", name, "--trainer.logging_steps", "5"]) == 0

    printed = capsys.readouterr()
    assert printed.err.count("is finished already") == 5 and "ROUGE-L" in printed.out
    assert stages() == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (["--ppo.kl_coef", "0.2"], "`ppo.kl_coef` was the default and is now 0.2"),
        (["--seed", "1"], "`seed` was 44413 and is now 1"),
        (["--eval.temperature", "1"], "`eval.temperature` was 0.7 and is now 1"),
    ],
)
def test_other_settings_are_refused_by_name(finished, override, message, capsys):
    before = Path("run/recipe.yaml").read_text()

    assert main(["run", "tiny.yaml", *override]) == 2
    assert message in capsys.readouterr().err
    assert Path("run/recipe.yaml").read_text() == before


def test_data_may_move_but_not_change(finished, capsys):
    shutil.copytree(SAMPLE / "summaries", "posts")
    assert main(["run", "tiny.yaml", "--data.completions", "posts"]) == 0

    Path("posts/train.jsonl").write_text("\n".join(Path("posts/train.jsonl").read_text().splitlines()[1:]))

    assert main(["run", "tiny.yaml", "--data.completions", "posts"]) == 2
    assert "`data.completions` was" in capsys.readouterr().err


def test_a_moved_run_goes_on_from_its_own_recipe(finished, capsys):
    shutil.move("run", "moved")

    assert main(["run", "moved/recipe.yaml"]) == 0
    assert capsys.readouterr().err.count("is finished already") == 5 and not Path("run").exists()


@pytest.mark.long
def test_eval_command_evaluates_again_with_new_settings(finished, all_end):
    assert main(["eval", "tiny.yaml"]) == 0
    before = stages()["eval"]["policies"]["ppo"]

    assert main(["eval", "tiny.yaml", "--eval.kl_temperature", "2", "--eval.batch_size", "1"]) == 0
    hotter = stages()["eval"]["policies"]["ppo"]
    assert main(["eval", "tiny.yaml", "--eval.temperature", "0"]) == 0

    assert hotter["score"] == before["score"] != stages()["eval"]["policies"]["ppo"]["score"]
    assert hotter["kl"] < before["kl"]


@pytest.mark.long
def test_stage_commands_and_an_interrupted_stage_give_the_unbroken_run(original, recipe, monkeypatch, capsys):
    def interrupt_second_rollout(self, *inputs, step=PPOTrainer.training_step):
        if self.state.global_step == 1:
            raise KeyboardInterrupt
        return step(self, *inputs)

    assert [main([stage, "tiny.yaml"]) for stage in ("sft", "dpo", "eval", "reward")] == [0] * 4
    with monkeypatch.context() as patch:
        patch.setattr(PPOTrainer, "training_step", interrupt_second_rollout)
        assert main(["ppo", "tiny.yaml"]) == 130
    assert main(["run", "tiny.yaml", "--ppo.lam", "0.1"]) == 2
    assert main(["run", "tiny.yaml", "--ppo.keep_checkpoints", "--ppo.per_device_train_batch_size", "2"]) == 0

    assert "Resuming from run/ppo/checkpoint-1" in capsys.readouterr().err
    assert saved_weights("run") == saved_weights(original / "run")
    assert stages()["eval"]["policies"] == stages(original / "run")["eval"]["policies"]
    assert Path("run/ppo/checkpoint-2/critic/model.safetensors").is_file()


@pytest.mark.long
def test_from_skips_training_and_centres_a_reward_model_without_touching_it(original, recipe):
    shutil.copytree(original / "run/reward", "foreign")
    config = json.loads(Path("foreign/config.json").read_text())
    offset = config.pop("score_offset")
    Path("foreign/config.json").write_text(json.dumps(config))

    assert main(["ppo", "tiny.yaml", "--sft.from", str(original / "run/sft"), "--reward.from", "foreign"]) == 0

    assert stages()["reward"]["score_offset"] == pytest.approx(offset)
    assert Path("run/ppo/model.safetensors").read_bytes() == saved_weights(original / "run")["ppo"]
    assert (
        not Path("run/sft/model.safetensors").exists() and "score_offset" not in Path("foreign/config.json").read_text()
    )


def test_a_replaced_from_model_is_noticed(original, recipe, capsys):
    shutil.copytree(original / "run/sft", "start")
    assert main(["sft", "tiny.yaml", "--sft.from", "start"]) == 0
    shutil.copy(original / "run/dpo/model.safetensors", "start")

    assert main(["dpo", "tiny.yaml", "--sft.from", "start"]) == 2
    assert "`sft.from` was" in capsys.readouterr().err


@pytest.mark.parametrize("at_eos", [True, False])
def test_a_foreign_reward_model_that_pads_with_eos_is_read_as_asked(original, recipe, at_eos):
    model, tokenizer = (
        tiny.scorer(vocab_size=608, pad_token_id=tiny.EOS),
        AutoTokenizer.from_pretrained(original / "base"),
    )
    for saved in (model, tokenizer):
        saved.save_pretrained("foreign")
    options = ["--reward.from", "foreign", "--reward.center_rewards", "false", "--reward.score_at_eos", str(at_eos)]

    assert main(["eval", "tiny.yaml", *options]) == 0

    pair = rows("run/eval/pairs.jsonl")[0]
    plain = model(torch.tensor([tokenizer.encode(pair["prompt"] + pair["chosen"] + "<eos>")])).logits.item()
    assert (pair["reward"][0] != pytest.approx(plain, abs=1e-4)) == at_eos


def test_unfit_models_are_refused_before_any_training(original, recipe, capsys):
    save_base_model("other", vocabulary=500)
    Path("other/tokenizer.json").write_text(Path("other/tokenizer.json").read_text().replace('"!"', '"!?!"'))

    for name, model in (
        ("two", tiny.scorer(num_labels=2)),
        ("torn", tiny.policy()),
        ("short", tiny.policy("gpt2", vocab_size=608, n_positions=20)),
    ):
        shutil.copytree(original / "base", name)
        model.save_pretrained(name)
    Path("torn/model.safetensors").write_bytes(Path("torn/model.safetensors").read_bytes()[:999])

    for arguments, message in [
        (["--reward.from", "two"], "classifier with one label"),
        (["--sft.from", "torn"], "Cannot load 'torn'"),
        (["--sft.from", str(original / "run")], "names a run folder"),
        (["--model", "short"], "has only 20 positions"),
        (["--dpo.from", "other"], "another vocabulary"),
        (["--reward.from", str(original / "base")], "not a trained reward model"),
        (["--model", "./absent"], "Cannot load './absent'"),
        (["--dpo.max_length", "5"], "`dpo.max_length`"),
    ]:
        assert main(["run", "tiny.yaml", *arguments]) == 2
        assert message in capsys.readouterr().err
        assert not Path("run/sft/model.safetensors").exists()


def test_rows_past_max_length_are_dropped_whole_and_counted(recipe):
    assert main(["sft", "tiny.yaml", "--sft.max_length", "170", "--sft.max_train_rows", "null"]) == 0

    report = stages()["sft"]["data"]["train"]
    assert 0 < report["over_max_length"] == 64 - report["used"]


def test_a_folder_in_use_or_with_foreign_files_is_refused(recipe, capsys):
    Path("run/dpo").mkdir(parents=True)
    with FileLock("run/.lock"):
        assert main(["sft", "tiny.yaml"]) == 2
    Path("run/dpo/notes.txt").write_text("mine")

    assert main(["run", "tiny.yaml"]) == 2
    printed = capsys.readouterr().err
    assert "Another trl_tldr is running" in printed and "files that trl_tldr did not write" in printed


@pytest.mark.long
def test_a_base_model_that_forbids_eos_gets_a_warning(original, recipe, capsys):
    shutil.copytree(original / "base", "stubborn")
    model = AutoModelForCausalLM.from_pretrained("stubborn")
    model.gpt_neox.final_layer_norm.bias.data.fill_(5.0)
    model.get_output_embeddings().weight.data[tiny.EOS] = -5.0
    model.save_pretrained("stubborn")

    assert main(["sft", "tiny.yaml", "--output_dir", "healthy"]) == 0
    assert "forbids EOS" not in capsys.readouterr().err
    assert main(["sft", "tiny.yaml", "--model", "stubborn"]) == 0
    assert "forbids EOS" in capsys.readouterr().err


@pytest.mark.parametrize(("folder", "policy"), [("run", "run/ppo"), ("run/sft", "run/sft")])
def test_summarize_gives_the_models_greedy_answer_to_the_papers_prompt(finished, folder, policy, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("My cat sings.\n"))
    tokenizer, model = AutoTokenizer.from_pretrained(policy), AutoModelForCausalLM.from_pretrained(policy)
    prompt = tokenizer("SUBREDDIT: r/cats\n\nTITLE: Help\n\nPOST: My cat sings.\n\nTL;DR:", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=9, do_sample=False)[0, prompt.input_ids.shape[1] :]

    options = ["--title", "Help", "--subreddit", "cats", "--temperature", "0", "--response_length", "9"]
    assert main(["summarize", folder, *options]) == 0

    assert capsys.readouterr().out == tokenizer.decode(expected, skip_special_tokens=True).strip() + "\n"


def test_another_task_from_one_csv_file(recipe, capsys):
    Path("qa.csv").write_text("Topic;Question;Answer\n" + "".join(f"maths;{n} + 1?;{n + 1}\n" for n in range(40)))
    data = ["--data.completions", "qa.csv", "--data.comparisons", "null", "--data.columns.completion", "answer"]
    data += ["--data.template", "{topic} Q: {question} A:", "--data.validation_fraction", "0.2"]

    assert main(["run", "tiny.yaml", "--stages", "sft,eval", *data]) == 0
    assert all(row["prompt"].startswith("maths Q: ") for row in rows("run/eval/samples-sft.jsonl"))
    assert main(["summarize", "run", "--post", "2 + 2?", "--field", "topic=maths"]) == 0
    assert main(["summarize", "run", "--post", "2 + 2?"]) == 2
    assert "The template needs topic, question" in capsys.readouterr().err


def test_summarize_gives_a_model_trained_on_ready_made_prompts_the_text_as_it_is(recipe, monkeypatch):
    Path("qa.jsonl").write_text("".join(json.dumps({"prompt": f"Q{n}?", "completion": "A"}) + "\n" for n in range(60)))
    assert main(["sft", "tiny.yaml", "--data.completions", "qa.jsonl", "--data.validation_fraction", "0.2"]) == 0
    seen = []
    monkeypatch.setattr(
        "trl_tldr.evaluation.generation.NativeSampler.sample",
        lambda _, prompts, *rest: seen.extend(prompts) or [Response((0,), ())],
    )

    assert main(["summarize", "run", "--post", "Q5?"]) == 0
    assert AutoTokenizer.from_pretrained("run/sft").decode(list(seen[0])) == "Q5?"
    assert main(["summarize", "run", "--post", "Q5?", "--title", "unused"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "mode"), [("ddp", ""), ("zero2", ""), ("zero3", ""), ("fsdp2", ""), ("ddp", "8bit"), ("zero2", "4bit")]
)
def test_two_processes_run_the_whole_recipe_and_end_where_one_does(recipe, engine, mode):
    if engine.startswith("zero"):
        pytest.importorskip("deepspeed")
    options = ["--trainer.use_cpu=false", "--trainer.max_train_rows=7", "--trainer.adam_epsilon=1e-3"]
    options += [f"--quantization={mode}"] if mode else []
    entry = [tiny.SCRIPTS / "on_cpu.py"] if engine == "fsdp2" else ["-m", "trl_tldr"]

    tiny.launch(engine, *entry, "run", "tiny.yaml", *options, "--trainer.keep_checkpoints")
    assert main(["run", "tiny.yaml", *options, "--output_dir", "alone"]) == 0

    mark = {"ddp": "optimizer.pt", "fsdp2": "pytorch_model_fsdp*"}.get(engine, "global_step*")
    for stage in ("sft", "reward", "ppo", "dpo"):
        assert (
            list(Path("run", stage, "checkpoint-2").glob(mark))
            and Path("run", stage, "checkpoint-2/rng_state_1.pth").exists()
        )
        together, alone = (load_file(next(Path(run, stage).glob("*.safetensors"))) for run in ("run", "alone"))
        torch.testing.assert_close(together, alone, atol=2e-4, rtol=0)
    torch.testing.assert_close(*(stages(run)["eval"]["policies"]["ppo"] for run in ("run", "alone")), atol=1e-2, rtol=0)


@pytest.fixture
def in_autocast(monkeypatch):
    """For each pass over rows, by the title of its progress bar."""
    found, bar = {}, scoring.progress_bar

    def watching(title, total):
        found[title] = torch.is_autocast_enabled("cpu" if tiny.ON_CPU else "cuda")
        return bar(title, total)

    for module in (scoring, generation):
        monkeypatch.setattr(module, "progress_bar", watching)
    return found


@pytest.mark.long
@pytest.mark.parametrize("bf16", [True, False])
def test_models_are_measured_in_the_precision_that_they_trained_in(recipe, bf16, in_autocast):
    assert main(["run", "tiny.yaml", "--stages=sft,reward,dpo,eval", f"--trainer.bf16={bf16}"]) == 0

    titles = ("Response loss before SFT", "Response loss after SFT", "Scoring by reward", "Pairs under reward")
    titles += ("Sampling sft", "Sampling dpo", "KL of dpo", "Pairs under dpo", "Pairs under sft")
    assert {title: in_autocast[title] for title in titles} == dict.fromkeys(titles, bf16)


@pytest.mark.long
@pytest.mark.parametrize("bf16", [True, False])
def test_models_from_elsewhere_are_measured_in_the_recipes_precision(original, recipe, bf16, in_autocast):
    save_base_model(Path("other"), vocabulary=500)
    given = {f"{stage}.from": str(original / "run" / stage) for stage in ("sft", "reward")}
    rival = {"extends": "tiny.yaml", "stages": ["rival", "eval"], "rival": {"kind": "policy", "from": "other"}}

    trl_tldr.run(rival, given | {"trainer.bf16": bf16, "eval.pool_size": None})

    titles = ("Sampling sft", "Sampling rival", "Scoring by reward", "Pairs under reward")
    assert {title: in_autocast[title] for title in titles} == dict.fromkeys(titles, bf16)


@pytest.mark.long
def test_centring_reads_only_as_many_references_as_it_may(recipe, capsys):
    command = ["run", "tiny.yaml", "--stages=sft,reward", "--reward.max_center_rows=3"]

    assert main([*command, "--reward.center_rewards=false"]) == 2 and "no effect" in capsys.readouterr().err
    assert main(command) == 0

    data = stages()["reward"]["data"]
    assert (data["references"]["used"], data["train"]["used"]) == (3, 8)
