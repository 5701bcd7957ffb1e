"""Recipes that train on thumbs and on rankings."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_chat
from tiny_runs import SAMPLE, rows, stages

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows

THUMBS = ["tiny.yaml", "--data.feedback=thumbs"]


def write_splits(folder, convert):
    for split in ("train", "validation"):
        posts = rows(SAMPLE / f"summaries/{split}.jsonl")[:12]
        write_rows(Path(folder, f"{split}.jsonl"), [convert(at, post) for at, post in enumerate(posts)])


@pytest.fixture
def thumbs():
    write_splits("thumbs", lambda at, post: post | {"label": "👍👎"[at % 2]})


@pytest.fixture
def ranked():
    def ranking(_, post):
        words = post["summary"].split()
        return post | {"responses": [" ".join(words[:count]) for count in (5, 3, 2)], "scores": [2, 1, 1]}

    write_splits("ranked", ranking)


@pytest.mark.long
def test_a_kto_stage_joins_a_finished_run(finished, thumbs, capsys):
    command = ["run", *THUMBS, "--stages=sft,kto,eval"]

    assert main(command) == 0

    kto, evaluation = stages()["kto"], stages()["eval"]
    assert kto["steps"] == 2 and kto["data"]["train"]["used"] == 8 and "kl" in kto["last_log"]
    assert "kto" in evaluation["policies"] and "kto" in evaluation["preferences"]
    assert "trained with KTO" in Path("run/kto/README.md").read_text()
    assert "KTO&#39;s implicit reward" in Path("run/report.html").read_text()

    assert main([*command, "--kto.per_device_train_batch_size=2"]) == 2  # which decides the baseline
    assert "kto.per_device_train_batch_size" in capsys.readouterr().err


def test_feedback_alone_trains_an_adapter_and_gives_the_prompts_to_evaluate_on(original, thumbs):
    quick = {"max_steps": 2, "global_batch_size": 4, "learning_rate": 1e-2, "use_cpu": tiny.ON_CPU}
    recipe = {"model": str(original / "base"), "output_dir": "run", "stages": ["liked", "eval"], "lora": {"r": 2}}
    recipe |= {"data": {"feedback": "thumbs"}, "liked": {"kind": "kto"} | quick}
    Path("alone.yaml").write_text(json.dumps(recipe | {"eval": {"max_eval_rows": 3, "response_length": 4}}))

    assert main(["run", "alone.yaml"]) == 0

    assert Path("run/liked/adapter_model.safetensors").is_file() and not Path("run/liked/ref").exists()
    samples = rows("run/eval/samples-liked.jsonl")
    assert len(samples) == 3 and "reference" not in samples[0] and any(row["kl"] for row in samples)


def test_the_plan_has_a_row_for_kto(thumbs, printed_json):
    plan = printed_json("plan", "pythia-1b", "--data.feedback=thumbs", "--stages=sft,dpo,kto")["stages"]

    assert plan["kto"]["weights_gib"] == plan["dpo"]["weights_gib"] > 1


def test_a_prompt_with_another_rows_completion_is_cut_to_the_models_positions(original, recipe, capsys):
    shutil.copytree(original / "base", "short")
    tiny.policy("gpt2", vocab_size=608, n_positions=32).save_pretrained("short")
    long_and_short = [("a" + " a" * 24, "a"), ("a", "a" + " a" * 24)]
    for split in ("train", "validation"):
        made = [{"prompt": f"{split[0]} {asked}", "completion": said, "label": 1} for asked, said in long_and_short]
        write_rows(Path(f"thumbs/{split}.jsonl"), made)

    assert main(["run", *THUMBS, "--model=short", "--stages=kto"]) == 0

    assert "shortens the mismatched completion of 1 train rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stages=sft,kto"], "kto needs `data.feedback`"),
        (["--stages=sft,kto", "--kto.per_device_train_batch_size=1"], "a micro-batch has only one row"),
        (["--data.comparisons=ranked", "--dpo.loss_type=ipo"], "In `dpo`: `loss_type` treats every pair"),
    ],
)
def test_a_mistake_shows_before_any_training(recipe, ranked, options, message, capsys):
    assert main(["run", "tiny.yaml", *options]) == 2

    assert message in capsys.readouterr().err and not Path("run/sft").exists()


@pytest.mark.long
def test_rankings_train_a_reward_model_and_dpo(original, recipe, ranked):
    whole_epoch = ["--trainer.max_steps=-1", "--trainer.num_train_epochs=1", "--trainer.max_train_rows=null"]
    options = ["--data.comparisons=ranked", "--stages=reward,dpo,eval", f"--sft.from={original}/run/sft"]

    assert main(["run", "tiny.yaml", *options, *whole_epoch]) == 0

    for name in ("reward", "dpo"):
        stage = stages()[name]
        assert (stage["steps"], stage["data"]["train"]["used"]) == (3, 24)  # 12 rankings, 4 to a step
        assert stage["data"]["train"]["dropped"] == {"tie": 12}
    assert "tie (12)" in Path("run/report.html").read_text()
    assert stages()["eval"]["pairs"] == 6 and "_ranking" not in rows("run/eval/pairs.jsonl")[0]


@pytest.mark.slow
def test_chats_with_a_label_stages_pairs_and_a_larger_budget(all_end):
    tiny_chat.save_model("chat")
    for seed, split in enumerate(("train", "validation")):
        pairs = tiny_chat.pairs(8, seed)
        liked = [{"prompt": row["prompt"], "completion": row["chosen"], "label": "yes"} for row in pairs]
        write_rows(Path(f"thumbs/{split}.jsonl"), liked)
        write_rows(
            Path(f"ranked/{split}.jsonl"), [{"prompt": row["prompt"], "responses": ["a", "b", "c"]} for row in pairs]
        )
    recipe = {"model": "chat", "output_dir": "run", "stages": ["reward", "more", "kto", "eval"]}
    recipe |= {"data": {"feedback": "thumbs", "comparisons": "ranked"}, "eval": {"response_length": 4}}
    recipe |= {"trainer": {"max_steps": 2, "global_batch_size": 4, "use_cpu": tiny.ON_CPU}}
    recipe |= {"more": {"kind": "label", "pairs": 4, "rewards": ["reward"], "response_length": 4}}
    Path("chats.yaml").write_text(json.dumps(recipe))

    assert main(["run", "chats.yaml", "--stages=reward,more,kto"]) == 0
    assert main(["run", "chats.yaml", "--kto.max_steps=3"]) == 0

    kto = stages()["kto"]
    assert kto["is_chat"] and kto["steps"] == 3
    assert (kto["data"]["train"]["used"], kto["data"]["labels"]["more"]["used"]) == (8, 8)
