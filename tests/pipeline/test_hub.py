"""The real Hub client against a stand-in on loopback."""

import json
import re
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
import tiny
import torch
import transformers
from hub_stand_in import TOKEN, Hub
from huggingface_hub import HfApi, ModelCard
from tiny_runs import stages
from transformers import AutoTokenizer

from trl_tldr import load_policy, load_reward_model
from trl_tldr.cards import Card
from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import scores
from trl_tldr.models.sequences import Sequences

STAGES = ["sft", "reward", "ppo", "dpo"]
PROMPT = "SUBREDDIT: r/cats\n\nTITLE: Noise\n\nPOST: My cat sings all night.\n\nTL;DR:"
RUN_SNIPPETS = """
import contextlib, io, json, sys
from trl_tldr import load_reward_model
printed = []
for snippet in json.load(open("snippets.json")):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(snippet, {})
    printed.append(output.getvalue())
print(json.dumps([printed, load_reward_model("owner/lora-reward").config.score_offset]))
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(transformers.trainer, "hf_api", lambda: HfApi(server.url))
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": tmp_path / "cache"}.items():
            monkeypatch.setenv(name, str(value))
        yield server
        server.shutdown()


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def local_output(folder, stage):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if stage == "reward":
        tokens = tokenizer.encode(PROMPT + " Its completion.<eos>")
        return scores(load_reward_model(str(folder)), Sequences.cut([tuple(tokens)], [1])).item()
    [tokens] = tiny.sample(
        load_policy(str(folder)), [tuple(tokenizer.encode(PROMPT))], torch.rand(1, 6), 0, [tiny.EOS], 1
    )
    return tokenizer.decode(list(tokens), skip_special_tokens=True) + "\n"


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_each_cards_snippet_downloads_what_was_pushed_and_gives_the_local_models_output(hub, original, with_lora):
    for name, folder in (("full", original), ("lora", with_lora)):
        shutil.copytree(folder / "run", name)
        assert main(["push", name]) == 0
    pushed = [(name, stage) for name in ("full", "lora") for stage in STAGES]
    cards = [hub.repositories[f"owner/{name}-{stage}"]["README.md"].decode() for name, stage in pushed]
    Path("snippets.json").write_text(json.dumps(list(map(snippet, cards))))

    printed, offset = json.loads(tiny.run_python("-c", RUN_SNIPPETS).stdout)

    for (name, stage), output in zip(pushed, printed, strict=True):
        expected = local_output(Path(name, stage), stage)
        if stage == "reward":
            output, expected = float(output), pytest.approx(expected, abs=1e-4)
        assert output == expected, (name, stage)
    assert offset == stages("lora")["reward"]["score_offset"] != 0
    assert not [content for content in hub.uploads if str(original).encode() in content]
    assert "adapter_config.json" not in hub.repositories["owner/lora-ppo"]  # its base is a local folder
    assert not any(hub.private.values())
    assert not [content for content in [*hub.uploads, *files_in(".").values()] if TOKEN.encode() in content]


def test_a_runs_card_has_base_data_recipe_details_and_results_but_no_local_folder(hub, finished, original):
    assert main(["push", "run", "--repo", "team/tldr", "--stages", "ppo", "--private"]) == 0

    files = hub.repositories["team/tldr-ppo"]
    card = files["README.md"].decode()
    assert list(hub.repositories) == ["team/tldr-ppo"] and hub.private["team/tldr-ppo"]
    assert ModelCard(card).data.pipeline_tag == "text-generation"
    for part in ("base_model: base", "summaries: bundled:summaries", "num_generations: 2"):
        assert part in card
    assert f"score_gain: {stages()['eval']['policies']['ppo']['score_gain']}" in card
    assert re.search(r"\| 22 \|.*\| As there \|", card) and re.search(r"\| 23 \|.*Other `ppo.response_length` \|", card)
    assert not [name for name, content in files.items() if str(original).encode() in content]
    assert not {"training_args.bin", "stage.json", "critic/model.safetensors"} & files.keys()


def test_a_private_push_to_a_public_repository_is_refused_before_any_upload(hub, finished, capsys):
    hub.repositories["owner/run-dpo"], hub.private["owner/run-dpo"] = {}, False
    settings = {"push_to_hub": True, "hub_model_id": "run-dpo", "hub_private_repo": True}

    assert main(["push", "run", "--private"]) == 2 and "exists and is public" in capsys.readouterr().err
    with pytest.raises(UserError, match="is public"):
        tiny.trainer("sft", settings=settings)
    with pytest.raises(UserError, match="is public"):
        tiny.trainer("sft", settings=settings | {"hub_private_repo": None}).push_to_hub(private=True)
    assert not hub.uploads


def test_a_repository_holds_exactly_what_was_pushed_and_a_new_branch_is_made(hub, finished):
    earlier = dict.fromkeys(("adapter_config.json", "adapter_model.safetensors", "old[1].bin", ".gitattributes"), b"{}")
    hub.repositories |= {"owner/run-sft": dict(earlier), "owner/tiny": dict(earlier)}

    assert main(["push", "run", "--stages", "sft"]) == 0 == main(["push", "run", "--stages", "sft", "--repo", "new"])
    tiny.trained("sft", settings={"hub_model_id": "tiny", "hub_revision": "v2", "max_steps": 1}).push_to_hub()

    assert hub.repositories["owner/run-sft"].keys() == {*hub.repositories["owner/new-sft"], ".gitattributes"}
    assert hub.repositories["owner/tiny"] == earlier and "model.safetensors" in hub.repositories["owner/tiny@v2"]
    assert "adapter_config.json" not in hub.repositories["owner/tiny@v2"]


def test_each_trained_stage_has_a_model_card(original):
    cards = {stage: (original / "run" / stage / "README.md").read_text() for stage in STAGES}

    assert all(f"name = 'run/{stage}'" in card for stage, card in cards.items()) and "with PPO" in cards["ppo"]


def test_a_failed_push_loses_nothing_and_can_be_repeated(hub, finished, monkeypatch, capsys):
    before = {path: content for path, content in files_in("run").items() if path.name != "README.md"}
    hub.refuses_commits = True
    assert main(["push", "run"]) == 2
    hub.refuses_commits = False
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_a_wrong_one")
        assert main(["push", "run"]) == 2

    printed = capsys.readouterr().err
    assert "Storage limit reached" in printed and "401" in printed and "hf_a_wrong_one" not in printed
    assert before.items() <= files_in("run").items() and not hub.uploads
    assert main(["push", "run"]) == 0
    assert hub.repositories["owner/run-dpo"]["model.safetensors"] == before[Path("run/dpo/model.safetensors")]


def test_a_run_pushes_only_when_asked_and_a_failure_leaves_its_stage_finished(hub, recipe, capsys):
    assert main(["sft", "tiny.yaml", "--output_dir", "quiet"]) == 0
    assert not hub.requests
    asking = ["sft", "tiny.yaml", "--sft.push_to_hub", "--sft.hub_model_id", "mine", "--sft.hub_private_repo"]
    hub.refuses_commits = True
    assert main(asking) == 2
    hub.refuses_commits = False

    assert main(asking) == 0
    assert "sft is finished already" in capsys.readouterr().err
    assert "model.safetensors" in hub.repositories["owner/mine"]
    assert "training_args.bin" not in hub.repositories["owner/mine"]
    assert main(["push", "run"]) == 0 == main(["push", "run", "--repo", "again"])
    assert hub.private == {"owner/mine": True, "owner/again-sft": True}


def test_a_run_that_could_not_push_says_so_before_training(hub, recipe, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_a_wrong_one")

    assert main(["run", "tiny.yaml", "--ppo.push_to_hub"]) == 2
    assert "Pushing ppo" in capsys.readouterr().err and not Path("run/sft").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "tiny.yaml", "--sft.push_to_hub"], "would overwrite one repository"),
        (["push", "."], "not a run folder"),
        (["push", "run", "--stages", "eval"], "Choose from"),
        (["run", "tiny.yaml", "--trainer.push_to_hub", "--trainer.hub_model_id", "a/b"], "Several stages would push"),
    ],
)
def test_mistakes_reach_no_server(hub, finished, arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err and not hub.requests


@pytest.mark.parametrize("stage", STAGES)
def test_every_trainer_pushes_checkpoints_and_its_model_without_the_token(hub, stage, monkeypatch, capsys):
    monkeypatch.delenv("HF_TOKEN")
    settings = {"push_to_hub": True, "hub_model_id": "tiny", "hub_token": TOKEN, "hub_strategy": "checkpoint"}
    settings["output_dir"] = str(Path("out").resolve())
    trainer = tiny.trained(stage, settings=settings | {"save_strategy": "steps", "max_steps": 1}, paper=True)

    trainer.push_to_hub()

    files = hub.repositories["owner/tiny"]
    assert "last-checkpoint/optimizer.pt" in files and not [name for name in files if "training_args" in name]
    assert not [content for content in hub.uploads if str(Path.cwd()).encode() in content]
    assert not [content for content in [*hub.uploads, *files_in("out").values()] if TOKEN.encode() in content]
    assert files["model.safetensors"] == Path("out/model.safetensors").read_bytes()
    card = files["README.md"].decode()
    assert "adam_epsilon: 1.0e-05" in card and "train_loss" in card and "As there" in card
    shutil.copytree("out", "owner/tiny")
    capsys.readouterr()
    exec(snippet(card), {})
    assert capsys.readouterr().out.strip()


def test_a_push_holds_the_model_and_no_checkpoint_or_other_file(hub):
    settings = {"push_to_hub": True, "hub_model_id": "tiny", "save_strategy": "steps", "max_steps": 1}
    trainer = tiny.trained("ppo", settings=settings | {"num_sample_generations": 1}, eval_dataset=tiny.prompts())
    Path("out/notes.txt").write_text("private")

    trainer.push_to_hub()

    parts = {"README", "config", "generation_config", "model", "tokenizer", "tokenizer_config", "chat_template"}
    assert {name.partition(".")[0] for name in hub.repositories["owner/tiny"]} == parts


def test_a_users_text_stays_inside_its_block():
    hostile = "```\n# Heading\n'); print('"
    card = Card("sft", "a/b", "base", {}, {"data": {"template": hostile}}, {}, {}, prompt=hostile).text()

    assert "\n# Heading" not in card and "````yaml" in card
    assert f"prompt = {hostile!r}\n" in card
