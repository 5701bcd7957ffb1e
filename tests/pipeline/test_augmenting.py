"""`data.augment`, and a label stage that samples from another column than the prompt."""

from pathlib import Path

import pytest
import tiny
import tiny_chat
from tiny_runs import rows, stages

from trl_tldr.cli import main
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.pair_sources import pairs_from

RECIPE = f"""
model: base
output_dir: run
stages: [drafts, warm, eval]
data: {{prompts: prompts, augment: "rows.py:prefixed"}}
trainer: {{use_cpu: {tiny.ON_CPU}}}
rewards: [rules.py:fives]
drafts: {{kind: label, rewards: [rules.py:fives], revise: "rules.py:with_fives", response_length: 3, temperature: 2}}
warm: {{kind: sft, labels: [drafts], max_steps: 1}}
eval: {{response_length: 2, pool_size: null}}
"""
RULES = """
def fives(completions, count):
    return [text.count("w5") / own for text, own in zip(completions, count)]

def with_fives(completions, count):
    return [" w5" * 3 * own for own in count]
"""
ROWS = """
def prefixed(row, split, rng):
    marks = ["w20", "w21"] if split == "train" else ["w22"]
    made = [{"prompt": f"{mark} {row['prompt']}", "task": row["prompt"], "count": row["count"] + 1} for mark in marks]
    return made if row["count"] else []

def unlisted(row, split, rng):
    return row

def failing(row, split, rng):
    return [{"prompt": row["question"]}]

def nameless(row, split, rng):
    return [{"text": "w5"}]

def leaking(row, split, rng):
    return [row | {"count": 1, "prompt": "w12 w3" if row["prompt"] == "w5 w3" else row["prompt"]}]

def both(row, split, rng):
    return prefixed(row, "train", rng)

def long_task(row, split, rng):
    return [row | {"task": "w5 " * 5000}]

def by_chance(row, split, rng):
    return [row | {"prompt": f"w{rng.randint(4, 29)} w{rng.randint(4, 29)} {row['prompt']}", "count": 1}]
"""
PROMPTS = [{"prompt": f"w{number} w3", "count": int(number != 4)} for number in range(4, 16)]


@pytest.fixture(autouse=True)
def task():
    for part in (tiny.policy(), tiny.tokenizer()):
        part.save_pretrained("base")
    tiny_chat.write("prompts", train=PROMPTS[:8], validation=PROMPTS[8:])
    for name, text in (("task.yaml", RECIPE), ("rules.py", RULES), ("rows.py", ROWS)):
        Path(name).write_text(text)


def prompts_in(file):
    return [row["prompt"] for row in rows(f"run/{file}.jsonl")]


@pytest.mark.long
def test_stages_read_the_made_rows_and_a_test_set_stays_as_it_is(capsys):
    tiny_chat.write("benchmark", test=[{"prompt": "w17 w18", "count": 1}])
    test = ["--test.kind=eval", "--test.prompts=benchmark", "--test.response_length=2", "--test.pool_size=null"]

    assert main(["run", "task.yaml", "--stages=drafts,warm,eval,test", *test]) == 0

    assert prompts_in("drafts/verdicts") == [f"w{mark} w{number} w3" for number in range(5, 12) for mark in (20, 21)]
    assert stages()["drafts"]["data"]["train"]["dropped"] == {"left out by `data.augment`": 1}
    assert prompts_in("eval/samples-warm") == [f"w22 w{number} w3" for number in range(12, 16)]
    assert prompts_in("test/samples-warm") == ["w17 w18"]
    Path("rows.py").write_text(ROWS.replace("w21", "w23"))
    assert main(["run", "task.yaml"]) == 2 and "data.augment" in capsys.readouterr().err


@pytest.mark.long
def test_the_rows_of_one_prompt_stay_together_in_a_split_and_a_subset():
    Path("all.csv").write_text("prompt,count\n" + "".join(f"w{number} w3,1\n" for number in range(4, 20)))

    assert (
        main(["run", "task.yaml", "--data.prompts=all.csv", "--data.validation_fraction=0.4", "--drafts.pairs=6"]) == 0
    )

    trained, held_out = ([text[4:] for text in prompts_in(file)] for file in ("drafts/verdicts", "eval/samples-warm"))
    assert len(trained) == 6 and trained[::2] == trained[1::2] and held_out and set(held_out).isdisjoint(trained)


@pytest.mark.long
def test_every_seed_reads_the_same_rows():
    found = []
    for seed in (1, 2):
        keys = [f"--seed={seed}", f"--output_dir=run/{seed}", "--data.augment=rows.py:by_chance", "--stages=drafts"]
        assert main(["run", "task.yaml", *keys]) == 0
        found.append(prompts_in(f"{seed}/drafts/verdicts"))

    assert found[0] == found[1] and len({text[:6] for text in found[0]}) > 4


@pytest.mark.long
@pytest.mark.parametrize("revise", ["rules.py:with_fives", "null"])
def test_a_task_is_answered_once_for_all_its_prompts(revise, monkeypatch):
    asked, answers = [], Context.answers

    def watching(self, policy, examples, *rest):
        asked.extend(tiny.tokenizer().decode(example["prompt_ids"]) for example in examples)
        return answers(self, policy, examples, *rest)

    monkeypatch.setattr(Context, "answers", watching)
    keys = ["--stages=drafts", "--drafts.sample_from=task", f"--drafts.revise={revise}", "--drafts.response_length=12"]

    assert main(["run", "task.yaml", *keys]) == 0

    each = 2 if revise == "null" else 1
    assert asked == [f"w{number} w3" for number in range(5, 12) for _ in range(each)]
    pairs = rows("run/drafts/verdicts.jsonl")
    assert [pair["prompt"][:3] for pair in pairs] == ["w20", "w21"] * 7
    assert [pair["b"] for pair in pairs[::2]] == [pair["b"] for pair in pairs[1::2]]
    assert len({pair["b"] for pair in pairs}) > 1 and all(pair["a"] != pair["b"] for pair in pairs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--data.augment=rows.py:missing", "`data.augment` names `missing`"),
        ("--data.augment=base", "must name a function"),
        ("--data.augment=rows.py:unlisted", "must return a list of rows"),
        ("--data.augment=rows.py:failing", "KeyError: 'question'"),
        ("--data.augment=rows.py:nameless", "which `data.augment` made"),
        ("--data.prompts=null", "`prompts`, which is not set"),
        ("--drafts.sample_from=topic", "needs text in the column 'topic'"),
    ],
)
def test_a_mistake_shows_before_any_stage(change, message, capsys):
    assert main(["run", "task.yaml", change]) == 2
    assert message in capsys.readouterr().err and not Path("run/drafts").exists()


def test_a_text_to_sample_from_must_fit_the_model(capsys):
    assert main(["run", "task.yaml", "--data.augment=rows.py:long_task", "--drafts.sample_from=task"]) == 2
    assert "positions" in capsys.readouterr().err and not Path("run/drafts").exists()


@pytest.mark.long
def test_a_validation_prompt_that_training_has_made_is_left_out():
    assert main(["run", "task.yaml", "--data.augment=rows.py:leaking"]) == 0

    assert prompts_in("eval/samples-warm") == ["w13 w3", "w14 w3", "w15 w3"]


@pytest.mark.long
def test_a_judge_compares_answers_to_the_same_made_prompt():
    assert main(["run", "task.yaml", "--data.augment=rows.py:both", "--eval.temperature=2"]) == 0

    pairs = pairs_from(Path("run/warm"), Path("run/original"))

    theirs = [row["summary"] for row in rows("run/eval/samples-original.jsonl")]
    assert [pair["b"] for pair in pairs] == theirs and theirs[::2] != theirs[1::2]
