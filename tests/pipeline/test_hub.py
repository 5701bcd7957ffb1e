"""The real Hub client against a stand-in on loopback."""

import ast
import html
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from hub_stand_in import TOKEN
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny_runs import stages
from transformers import AutoTokenizer

from trl_tldr import load_policy, load_reward_model
from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import scores
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.running.hub import stage_card
from trl_tldr.publish.cards import Card
from trl_tldr.runs.folder import RunFolder
from trl_tldr.trainers.checkpoints import complete_checkpoints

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


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def results_on(card):
    page = MarkdownIt().render(card)
    return yaml.safe_load(html.unescape(re.search("<h2>Results</h2>\n<pre>(?:<code.*?>)?(.*?)</", page, re.DOTALL)[1]))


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
    for part in ("base_model: base", "completions: bundled:summaries", "num_generations: 2"):
        assert part in card
    figures = {name: value for name, value in stages()["eval"]["policies"]["ppo"].items() if name != "collapse"}
    assert results_on(card)["validation_samples"].items() >= figures.items()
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


STALE = ("adapter_config.json", "adapter_model.safetensors", "model-00001-of-00002.safetensors", "vocab.json")
OWNERS = ("LICENSE", ".gitattributes", "model.Q4_K_M.gguf", "onnx/model.onnx", "onnx/config.json", "old[1].bin")
OWNERS += ("tokenizer_notes.md", "model-int4.safetensors", "fp16/model.safetensors", "checkpoint-9/optimizer.pt")


def test_a_push_deletes_and_names_the_earlier_models_files_and_no_other(hub, finished, capsys):
    earlier = dict.fromkeys((*STALE, *OWNERS), b"{}")
    hub.repositories |= {"owner/old-sft": dict(earlier), "owner/tiny": dict(earlier)}

    assert main(["push", "run", "--stages", "sft"]) == 0 == main(["push", "run", "--stages", "sft", "--repo", "old"])
    [deletion] = [line for line in capsys.readouterr().err.splitlines() if "Deleted" in line]
    tiny.trained("sft", settings={"hub_model_id": "tiny", "hub_revision": "v2", "max_steps": 1}).push_to_hub()

    assert hub.repositories["owner/old-sft"].keys() == {*hub.repositories["owner/run-sft"], *OWNERS}
    assert [name for name in earlier if name in deletion] == list(STALE)
    assert hub.repositories["owner/tiny"] == earlier and "model.safetensors" in hub.repositories["owner/tiny@v2"]
    assert hub.repositories["owner/tiny@v2"].keys() & earlier.keys() == set(OWNERS)


@pytest.mark.parametrize(
    "edit",
    [
        lambda card: card + b"\n## Limits\n\nNot for medical use.\n",
        lambda card: card.replace(b"library_name:", b"license: mit\nlibrary_name:"),
        lambda card: b"# My own words\n",
    ],
    ids=["text", "metadata", "rewritten"],
)
def test_a_card_that_was_edited_on_the_hub_stays_and_the_model_is_still_replaced(hub, finished, edit, capsys):
    push = ["push", "run", "--stages", "sft"]
    assert main(push) == 0
    files = hub.repositories["owner/run-sft"]
    files["README.md"] = edited = edit(files["README.md"])
    Path("run/sft/generation_config.json").write_text('{"top_k": 3}')

    assert main(push) == 0

    assert files["README.md"] == edited and "so it stays" in capsys.readouterr().err
    assert files["generation_config.json"] == b'{"top_k": 3}'
    del files["README.md"]
    assert main(push) == 0 and files["README.md"] == Path("run/sft/README.md").read_bytes()


def test_an_adapters_unedited_card_is_renewed_and_one_edited_in_its_folder_is_kept_and_pushed(hub):
    tiny.policy().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    trainer = tiny.trained("sft", tiny.adapted(load_policy("base")), settings={"max_steps": 1})
    trainer.push_to_hub()
    trainer.push_to_hub(tags="second")
    files = hub.repositories["owner/out"]
    assert "second" in ModelCard(files["README.md"].decode()).data.tags

    Path("out/README.md").write_bytes(edited := files["README.md"] + b"Mine.\n")
    trainer.push_to_hub()

    assert files["README.md"] == Path("out/README.md").read_bytes() == edited


def test_a_card_edited_in_a_run_stays_and_one_that_may_have_been_is_set_aside(hub, finished):
    Path("run/sft/README.md").write_text("# Mine\n")
    unmarked = re.sub("trl_tldr_checksum.*\n", "", Path("run/dpo/README.md").read_text())
    Path("run/dpo/README.md").write_text(unmarked)

    assert main(["push", "run", "--stages", "sft,dpo"]) == 0

    assert hub.repositories["owner/run-sft"]["README.md"] == Path("run/sft/README.md").read_bytes() == b"# Mine\n"
    assert b"name = 'owner/run-dpo'" in hub.repositories["owner/run-dpo"]["README.md"]
    assert Path("run/dpo/README.earlier-1.md").read_text() == unmarked


def test_a_repository_made_on_the_website_gets_a_card_and_keeps_its_licence(hub, finished):
    hub.repositories["owner/run-sft"] = {"README.md": b"---\r\nlicense: mit\r\n---\r\n"}

    assert main(["push", "run", "--stages", "sft"]) == 0

    card = ModelCard(hub.repositories["owner/run-sft"]["README.md"].decode())
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "text-generation") and "## Use" in card.text


@pytest.mark.long
def test_each_run_has_its_own_repository_and_pushes_only_what_has_changed(hub, finished, capsys):
    shutil.copytree("run", "second")
    again = ["sft", "tiny.yaml", "--sft.push_to_hub"]
    assert main(again) == 0 == main([*again, "--output_dir", "second"])
    assert hub.commits == ["owner/run-sft", "owner/second-sft"]
    files = hub.repositories["owner/run-sft"]
    files |= {"generation_config.json": b'{"temperature": 0.5}', "LICENSE": b"MIT"}

    assert main(again) == 0 == main(["push", "run", "--stages", "sft"])

    assert len(hub.commits) == 2 and "has not changed" in capsys.readouterr().err
    files.clear()
    assert main(again) == 0 and "model.safetensors" in files


@pytest.mark.long
def test_a_run_of_the_same_name_is_refused_before_training_unless_it_names_the_repository(hub, finished, capsys):
    assert main(["push", "run", "--stages", "sft"]) == 0
    first = hub.repositories["owner/run-sft"]["model.safetensors"]
    other = ["sft", "tiny.yaml", "--sft.push_to_hub", "--output_dir", "elsewhere/run", "--seed", "3"]

    assert main(other) == 2

    assert "was not pushed from" in capsys.readouterr().err and not Path("elsewhere/run/sft").exists()
    Path("run/.pushed.json").unlink()  # as an earlier release left it: the weights show whose the repository is
    assert main(["push", "run", "--stages", "sft"]) == 0
    shutil.rmtree("run/sft")
    assert main(["sft", "tiny.yaml", "--sft.push_to_hub"]) == 0
    assert main([*other, "--sft.hub_model_id", "run-sft"]) == 0
    assert hub.repositories["owner/run-sft"]["model.safetensors"] != first
    assert main(["push", "run", "--stages", "sft"]) == 2


def test_a_trainer_replaces_only_its_own_folders_model_in_a_repository_that_nobody_named(hub):
    settings = {"push_to_hub": True, "max_steps": 1}
    first, at_the_same_time = (tiny.trained("sft", settings=settings | {"output_dir": f"{run}/sft"}) for run in "ab")
    first.push_to_hub()
    at_the_same_time.train()

    with pytest.raises(UserError, match="hub_model_id"):
        at_the_same_time.push_to_hub()
    with pytest.raises(UserError, match="hub_model_id"):
        tiny.trainer("sft", settings=settings | {"output_dir": "c/sft"})
    tiny.trained("sft", tiny.policy(seed=4), settings=settings | {"output_dir": "a/sft"}).push_to_hub()

    assert hub.commits == ["owner/sft"] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("strategy", "kept"),
    [("all_checkpoints", {"checkpoint-1", "checkpoint-2"}), ("checkpoint", {"last-checkpoint"})],
)
def test_pushed_checkpoints_outlast_the_runs_last_commit(hub, recipe, strategy, kept):
    hub.repositories["owner/run-sft"] = {f"{folder}/adapter_config.json": b"{}" for folder in kept}

    assert main(["sft", "tiny.yaml", "--sft.push_to_hub", "--sft.hub_strategy", strategy]) == 0

    files = hub.repositories["owner/run-sft"]
    assert {name.partition("/")[0] for name in files if name.endswith("/optimizer.pt")} == kept
    assert not [name for name in files if "adapter" in name] and list(hub.repositories) == ["owner/run-sft"]
    assert files["model.safetensors"] == Path("run/sft/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_merged_adapter_with_a_raised_budget_replaces_its_own_model_and_its_checkpoint_resumes(hub, recipe):
    command = ["sft", "tiny.yaml", "--lora.r=2", "--sft.push_to_hub", "--sft.hub_strategy=all_checkpoints"]

    assert main(command) == 0 == main([*command, "--sft.max_steps=3"])

    commits, files = len(hub.commits), hub.repositories["owner/run-sft"]
    assert main([*command, "--sft.max_steps=3"]) == 0 and len(hub.commits) == commits
    assert b"steps: 3" in files["README.md"] and "adapter_config.json" not in files
    for name, content in files.items():
        Path("download", name).parent.mkdir(parents=True, exist_ok=True)
        Path("download", name).write_bytes(content)
    assert [step for step, _ in complete_checkpoints("download")] == [3, 2, 1]


def test_damaged_weights_are_not_pushed(hub, finished, capsys):
    Path("run/dpo/model.safetensors").unlink()

    assert main(["push", "run"]) == 2 and "model.safetensors is missing" in capsys.readouterr().err and not hub.requests


@pytest.mark.long
def test_a_card_names_what_was_compared_and_shows_no_circular_win_rate(finished, server):
    Path("questions").mkdir()
    for split in ("train", "validation"):
        write_rows(Path(f"questions/{split}.jsonl"), [{"prompt": f"{split} question {number}"} for number in range(4)])
    Path("checks.py").write_text("def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n")
    name = "<b>odd</b> *one*"
    keys = {"stages": ["ppo", "eval"], "data": {"prompts": "questions"}, "output_dir": "own", "reward_weights": [-1]}
    keys |= {"rewards": [{"from": "checks.py:odd", "name": name}], "eval": {"judge": "openai:m", "pool_size": None}}
    tiny_keys = yaml.safe_load(Path("tiny.yaml").read_text())
    Path("own.yaml").write_text(yaml.safe_dump({key: tiny_keys[key] for key in ("model", "trainer", "ppo")} | keys))

    assert main(["run", "own.yaml"]) == 0
    assert main(["eval", "tiny.yaml", "--eval.judge=reward:run/reward", "--eval.judge_check_rows=null"]) == 0

    card = Path("own/ppo/README.md").read_text()
    samples = results_on(card)["validation_samples"]
    assert "against_references" not in card and "<b>" not in card
    assert results_on(card)["against_original"]["judged"] == samples["prompts"] == 4
    assert (samples["compared_with"], samples["lower_is_better"]) == ("original", [name])
    verdicts = results_on(Path("run/ppo/README.md").read_text())["against_references"]
    assert verdicts.keys() == {"judges", "withheld"} and "circular" in verdicts["withheld"]


def test_a_checkpoint_that_could_not_be_pushed_is_reported(hub, caplog):
    hub.refuses_commits = True

    trainer = tiny.trained("sft", settings={"push_to_hub": True, "save_strategy": "steps", "max_steps": 1})

    trainer._publisher._uploads.shutdown()
    assert "Storage limit reached" in caplog.text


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


@pytest.mark.long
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
    for name in ("notes.txt", "tokenizer_notes.md", "vocabulary.csv", "topics.model", "model-old.safetensors"):
        Path("out", name).write_text("private")

    trainer.push_to_hub()

    parts = {"README", "config", "generation_config", "model", "tokenizer", "tokenizer_config", "chat_template"}
    assert {name.partition(".")[0] for name in hub.repositories["owner/tiny"]} == parts


def test_a_users_text_stays_inside_its_block():
    hostile = "```\n# Heading\n'); print('"
    card = Card("sft", "a/b", "base", {}, {"data": {"template": hostile}}, {}, {}, prompt=hostile).text()

    assert "\n# Heading" not in card and "````yaml" in card
    assert f"prompt = {hostile!r}\n" in card


@pytest.mark.parametrize(
    "text", ["<img src=x onerror=alert(1)>", "<!-- `a` --> &lt;", "[a](b) *c* _d_ ![e](f)", "```\n# g\n<b>"]
)
def test_html_and_markdown_in_a_users_text_are_shown_and_not_obeyed(text):
    results = {"rewards": {text: 1.0}}
    card = Card("ppo", text, "base", {}, {"rewards": [{"name": text}]}, {}, results, prompt=text).text()

    page = MarkdownIt().render(ModelCard(card).text)

    assert set(re.findall(r"<([^/>\s]+)", page)) <= {"h1", "h2", "p", "pre", "code"} and page.count("<h1>") == 1
    assert not re.search("<(?!/?pre>)", card)
    assert html.unescape(re.search("<h1>(.*)</h1>", page, re.DOTALL)[1]) == text
    blocks = [html.unescape(block) for block in re.findall("<pre>(?:<code.*?>)?(.*?)</", page, re.DOTALL)]
    assert yaml.safe_load(blocks[2]) == results
    assert ast.literal_eval(re.search("prompt = (.*)", blocks[0])[1]) == text


def test_a_card_names_no_folder_of_a_judge_or_a_reward():
    recipe = {"judge": ["trained:/home/ada/judge", "reward:~/ada/model"], "rewards": ["/home/ada/rewards.py:short"]}

    card = Card("ppo", "a/b", "base", {}, recipe, {}, {}).text()

    assert "ada" not in card and "trained:judge" in card and "rewards.py:short" in card


def test_a_card_shows_no_text_that_a_reward_function_was_given(finished):
    args = {"api_key": "sk-secret", "url": "https://secret.example/grade", "headers": {"Auth": "secret"}, "limit": 48}
    saved = yaml.safe_load(Path("run/recipe.yaml").read_text())
    saved["rewards"] = saved["ppo"]["rewards"] = [{"from": "rules.py:graded", "args": args}]
    Path("run/recipe.yaml").write_text(json.dumps(saved))

    card = stage_card(RunFolder(Path("run")), "ppo", "me/it").text()

    assert "secret" not in card and card.count("api_key: withheld") == card.count("limit: 48") == 2
