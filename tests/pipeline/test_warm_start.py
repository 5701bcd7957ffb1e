"""SFT on the winners of a label stage, whose responses a function may have revised."""

import csv
import json
from pathlib import Path

import pytest
import tiny
import tiny_chat
from tiny_runs import rows, stages

import trl_tldr
from trl_tldr import SFTTrainer
from trl_tldr.cli import main
from trl_tldr.data import DataConfig, load_completions
from trl_tldr.pipeline.context.circularity import why_circular
from trl_tldr.pipeline.running.generating import find_policy

RECIPE = f"""
model: base
output_dir: run
stages: [drafts, warm, eval]
data: {{prompts: prompts}}
trainer: {{use_cpu: {tiny.ON_CPU}}}
rewards: [rules.py:fives]
drafts: {{kind: label, rewards: [rules.py:fives], revise: "rules.py:with_fives", response_length: 2}}
warm: {{kind: sft, labels: [drafts], global_batch_size: 8, num_train_epochs: 20, learning_rate: 1e-2}}
eval: {{response_length: 4, pool_size: null}}
"""
RULES = """
def fives(completions):
    return [text.count("w5") for text in completions]

def with_fives(completions, count):
    return [" w5" * own if own else None for own in count]

def numbers(completions):
    return [1] * len(completions)
"""


@pytest.fixture(autouse=True)
def task():
    for part in (tiny.policy(), tiny.tokenizer()):
        part.save_pretrained("base")
    prompts = [{"prompt": f"w{number} w3", "count": 3 * (number > 5)} for number in range(4, 16)]
    tiny_chat.write("prompts", train=prompts[:8], validation=prompts[8:])
    Path("task.yaml").write_text(RECIPE)
    Path("rules.py").write_text(RULES)


@pytest.fixture
def imitated(monkeypatch):
    seen, build = [], SFTTrainer.__init__

    def watching(self, **arguments):
        seen.extend(row["completion"].strip() for row in arguments["train_dataset"])
        build(self, **arguments)

    monkeypatch.setattr(SFTTrainer, "__init__", watching)
    return seen


@pytest.mark.long
def test_the_policy_learns_the_revisions_and_its_gain_is_over_the_original(imitated, capsys):
    assert main(["run", "task.yaml"]) == main(["run", "run"]) == 0

    found = stages()
    assert imitated == ["w5 w5 w5"] * 6 and (found["drafts"]["decided"], found["drafts"]["ties"]) == (6, 2)
    assert found["eval"]["baseline"] == "original" and found["eval"]["policies"]["warm"]["score_gain"] > 1
    Path("rules.py").write_text(RULES + "\nother = 1")
    assert main(["run", "task.yaml"]) == 2 and "drafts.revise" in capsys.readouterr().err


@pytest.mark.long
def test_winners_train_beside_the_summaries(imitated):
    tiny_chat.write(
        "pairs", train=[{"prompt": "w20", "completion": "w7"}], validation=[{"prompt": "w21", "completion": "w8"}]
    )

    assert main(["run", "task.yaml", "--data.completions=pairs", "--stages=drafts,warm", "--warm.max_steps=1"]) == 0

    assert sorted(imitated) == ["w5 w5 w5"] * 6 + ["w7"] and "summary_loss_after" in stages()["warm"]


@pytest.mark.long
def test_people_who_vote_for_a_response_that_broke_off_do_not_teach_it(imitated):
    command = ["run", "task.yaml", "--drafts.rewards=null", "--drafts.ballot=true", "--stages=drafts,warm"]
    assert main(command) == 3
    with open("run/drafts/ballot.csv", encoding="utf-8-sig") as file:
        ballot = list(csv.reader(file))
    with open("run/drafts/ballot.csv", "w") as file:
        csv.writer(file).writerows([ballot[0], *([*row[:-1], "a"] for row in ballot[1:])])

    assert main([*command, "--warm.max_steps=1"]) == 0

    broken = sum(row["winner"] in row.get("cut_off", ()) for row in rows("run/drafts/verdicts.jsonl"))
    assert stages()["warm"]["data"]["labels"]["drafts"]["dropped"]["winner did not end"] == broken > 0
    assert len(imitated) <= 8 - broken


def test_a_file_of_verdicts_gives_its_winners():
    pair = {"a": "w5", "b": "w6"}
    verdicts = [pair | {"prompt": f"w{10 + at}", "winner": winner} for at, winner in enumerate(["a", "B", "tie", None])]
    Path("votes.jsonl").write_text("\n".join(map(json.dumps, verdicts)))

    dataset, report = load_completions(
        DataConfig(completions="votes.jsonl", validation_fraction=0), tiny.tokenizer(), "train"
    )

    assert [text.strip() for text in dataset["completion"]] == ["w5", "w6"]
    assert report.dropped == {"tie": 1, "no verdict": 1}


@pytest.mark.parametrize(
    ("revise", "message"),
    [
        ("base", "must name a function"),
        ("rules.py:missing", "no such function"),
        ("rules.py:numbers", "a text or None"),
    ],
)
def test_an_unfit_revision_is_refused(revise, message, capsys):
    assert main(["run", "task.yaml", f"--drafts.revise={revise}"]) == 2
    assert message in capsys.readouterr().err and not Path("run/warm").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--measures=rules.py:fives", "`drafts` is rewarded by the same"),
        ("--warm.eval_strategy=epoch", "only `labels`"),
    ],
)
def test_a_mistake_shows_before_any_stage(change, message, capsys):
    assert main(["run", "task.yaml", change]) == 2
    assert message in capsys.readouterr().err and not Path("run/drafts").exists()


@pytest.mark.long
def test_from_python_and_a_given_model_up_to_dpo():
    def revise(completions, address):
        return [" w5"] * len(completions)

    changes = {"model": None, "sft.from": "base", "stages": ["drafts", "warm", "dpo"], "dpo.start": "warm"}
    changes |= {"drafts.revise": {"from": revise, "args": {"address": "private"}}, "trainer.max_steps": 1}

    trl_tldr.run("task.yaml", changes)

    assert (
        "private" not in Path("run/warm/README.md").read_text() and "withheld" in Path("run/warm/README.md").read_text()
    )
    assert Path(find_policy("run")[0]).name == "dpo"


def test_pairs_that_do_not_say_which_responses_broke_off_are_not_imitated(capsys):
    assert main(["run", "task.yaml", "--stages=drafts"]) == 0
    record = json.loads(Path("run/drafts/stage.json").read_text())
    del record["figures"]["cut_off"]
    Path("run/drafts/stage.json").write_text(json.dumps(record))

    assert main(["run", "task.yaml"]) == 2 and "An earlier release made `drafts`" in capsys.readouterr().err


def test_the_judge_of_imitated_verdicts_is_circular():
    Path("votes.jsonl").write_text(
        json.dumps({"prompt": "w3", "a": "w5", "b": "w6", "winner": "a", "judge": "openai:a"})
    )
    recipe = {"model": "base", "data": {"completions": "votes.jsonl"}, "sft": {}}

    assert why_circular(["openai:a"], Path("run"), recipe, ["sft"])
    assert not why_circular(["openai:b"], Path("run"), recipe, ["sft"])


def test_the_plan_follows_the_number_of_pairs(printed_json):
    few, many = (printed_json("plan", "task.yaml", f"--drafts.pairs={pairs}")["stages"] for pairs in (10, 1000))
    assert many["warm"]["flops"] == pytest.approx(100 * few["warm"]["flops"])


def test_a_finished_warm_start_can_be_given_to_another_run():
    assert main(["run", "task.yaml", "--warm.from=base", "--stages=eval"]) == 0

    assert list(stages()["eval"]["policies"]) == ["warm"]


@pytest.mark.parametrize("revise", ["null", "rules.py:doubled"])
def test_of_several_samples_the_best_and_the_worst_make_the_pair(revise):
    noting = """
def doubled(completions):
    return [f"{text} {text}" for text in completions]

def total(completions):
    totals = [sum(int(word[1:]) for word in text.split()) for text in completions]
    open("totals.json", "w").write(str(totals))
    return totals
"""
    Path("rules.py").write_text(RULES + noting)
    keys = ["--drafts.samples=5", f"--drafts.revise={revise}", "--drafts.rewards=rules.py:total", "--stages=drafts"]

    assert main(["run", "task.yaml", *keys]) == 0

    totals, verdicts = json.loads(Path("totals.json").read_text()), rows("run/drafts/verdicts.jsonl")
    size = 5 if revise == "null" else 10
    assert len(totals) == size * len(verdicts) == size * 8
    for number, verdict in enumerate(verdicts):
        own = totals[number * size :][:size]
        sides = verdict[verdict["winner"]], verdict["b" if verdict["winner"] == "a" else "a"]
        assert [sum(int(word[1:]) for word in side.split()) for side in sides] == [max(own), min(own)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["--drafts.samples=1", "--drafts.revise=null"], "a pair needs two"),
        (["--drafts.samples=2", "--drafts.rewards=null", "--drafts.ballot=true"], "needs `drafts.rewards`"),
    ],
)
def test_samples_that_make_no_pair_are_refused(keys, message, capsys):
    assert main(["run", "task.yaml", *keys]) == 2 and message in capsys.readouterr().err
