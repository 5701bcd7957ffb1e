"""Rows that would train on something else than they say, through the loaders, the trainers and a run."""

import json
from pathlib import Path

import pytest
import real_templates
import tiny
import tiny_chat
import trl
from data_helpers import PROMPT_ID, comparisons, ids, pythia, sentencepiece_style, summaries, summaries_from
from datasets import Dataset
from real_templates import assistant, calling, result, user

from trl_tldr.cli import main
from trl_tldr.data import DataConfig, encode_prompt
from trl_tldr.errors import UserError

SHOTS = "Question: Ann has 3 cats and gets 4 more. How many has she?\nAnswer: 3 and 4 are 7.\n\n" * 30
ASKED = [f"{SHOTS}Question: What is {n} and {n}?\nAnswer:" for n in range(3)]


def learned(rows, tokenizer, package=None, **settings):
    model = tiny.policy("llama", vocab_size=len(tokenizer), pad_token_id=None, max_position_embeddings=4096)
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    settings = {"max_length": None} | settings
    trainer = tiny.trainer("sft", model, dataset, package=package, settings=settings, processing_class=tokenizer)
    labels = trainer.data_collator([next(iter(trainer.train_dataset))])["labels"][0]
    return tokenizer.decode(labels[labels >= 0])


@pytest.mark.parametrize("settings", [{}, {"template": "Solve.\n{prompt}"}])
def test_few_shot_prompts_keep_their_questions(settings, tmp_path):
    dataset, report = summaries(tmp_path, [{"prompt": text, "completion": "2"} for text in ASKED], **settings)

    assert list(dataset["prompt_ids"]) == [ids(settings.get("template", "{prompt}").format(prompt=t)) for t in ASKED]
    assert report.shortened == 0 and report.lengths["prompt"].min > 512


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_prompt_without_a_field_to_cut_is_dropped_at_either_limit(as_chat, tmp_path):
    tokenizer, long = tiny_chat.tokenizer(), [user(SHOTS), assistant("7"), user("And now?")] if as_chat else ASKED[0]
    rows = [{"prompt": prompt, "completion": "2"} for prompt in (long, [user("Hi")] if as_chat else "Hi")]

    _, stated = summaries(tmp_path, rows, tokenizer=tokenizer, max_query_length=100)
    tokenizer.model_max_length = 100
    _, models = summaries(tmp_path, rows, tokenizer=tokenizer)

    assert (stated.shortened, stated.dropped) == (0, {"prompt over max_query_length": 1})
    assert (models.shortened, models.dropped) == (0, {"prompt over the model's limit": 1})


def test_a_post_is_still_cut_to_the_papers_length():
    fields = PROMPT_ID | {"post": SHOTS}

    assert encode_prompt(DataConfig(), pythia(), fields) == encode_prompt(DataConfig.paper(), pythia(), fields)
    assert 480 < len(encode_prompt(DataConfig(), pythia(), fields)[0]) <= 512


@pytest.mark.slow
def test_a_run_drops_prompts_that_leave_no_room_for_a_response_and_its_report_says_so(capsys):
    model = tiny.policy("gpt2", vocab_size=tiny_chat.VOCABULARY, pad_token_id=None, max_position_embeddings=64)
    rows = [{"prompt": f"Is it {n}?", "answer": n} for n in range(8)]
    long = [{"prompt": "7" * length, "answer": 7} for length in (61, 200)]
    recipe = {
        "model": tiny_chat.save_model("model", model),
        "output_dir": "run",
        "stages": ["ppo", "eval"],
        "rewards": ["trl_tldr.rewards:correct_number"],
        "data": {"prompts": tiny_chat.write("asked", train=rows[:4] + long, validation=rows[4:])},
        "trainer": {"global_batch_size": 4},
        "ppo": {"max_steps": 1, "response_length": 4, "advantage_estimator": "grpo", "num_generations": 2},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))

    assert main(["run", "recipe.yaml"]) == 0

    assert "2 of the 6 train rows of asked are dropped" in Path("run/report.html").read_text()
    assert main(["run", "recipe.yaml", "--data.max_query_length=512"]) == 2
    assert "`data.max_query_length`" in capsys.readouterr().err


@pytest.mark.parametrize(
    "messages",
    [
        [user("Weather?"), calling("Oslo")],
        [user("Weather?"), calling("Oslo") | {"content": "I will look."}],
        [user("Weather?"), calling("Oslo"), result("Rain"), assistant("It rains.")],
    ],
)
def test_a_tool_call_that_the_template_erases_is_refused(messages, tmp_path):
    tokenizer, rows = tiny_chat.tokenizer(), [{"messages": messages}]

    with pytest.raises(UserError, match="erases `tool_calls`"):
        summaries(tmp_path, [{"messages": tiny_chat.said("a", "b")}, *rows], tokenizer=tokenizer)
    with pytest.raises(UserError, match="erases `tool_calls`"):
        learned(rows, tokenizer)


def test_a_pair_that_differs_only_in_what_the_template_erases_is_refused(tmp_path):
    row = {"prompt": [user("Weather?")], "chosen": [calling("Oslo")], "rejected": [calling("Rome")]}

    with pytest.raises(UserError, match="erases `tool_calls`"):
        comparisons(tmp_path, [row], tokenizer=tiny_chat.tokenizer())


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("deepseek_r1_distill", assistant("<think>6 times 7</think>42")),
        ("deepseek_r1_distill", assistant("42", reasoning_content="6 times 7")),
        ("gptoss", assistant("42", reasoning_content="6 times 7")),
        ("qwen3", assistant("42", thinking="6 times 7")),
    ],
)
def test_reasoning_is_trained_on(name, reply, tmp_path):
    tokenizer, rows = real_templates.tokenizer(name), [{"messages": [user("How many?"), reply]}]

    dataset, _ = summaries(tmp_path, rows, tokenizer=tokenizer)

    assert "6 times 7" in learned(dataset, tokenizer, completion_only_loss=True)
    assert "6 times 7" in learned(rows, tokenizer)


def test_reasoning_is_trained_on_as_in_trl(tmp_path):
    tokenizer = real_templates.tokenizer("deepseek_r1_distill")
    rows = [{"messages": [user("a"), assistant("<think>\nb</think>c"), user("d"), assistant("<think>\ne</think>f")]}]

    dataset, _ = summaries(tmp_path, rows, tokenizer=tokenizer)

    ours = learned(dataset, tokenizer, assistant_only_loss=True)
    assert ours == learned(rows, tokenizer, trl, assistant_only_loss=True) and ours.startswith("b</think>c")


def test_erased_reasoning_of_earlier_turns_is_counted(tmp_path):
    messages = [user("a"), assistant("b", thinking="c"), user("d"), assistant("e", thinking="f")]

    _, report = summaries(tmp_path, [{"messages": messages}], tokenizer=real_templates.tokenizer("gptoss"))

    assert report.notes["reasoning of earlier turns erased by the chat template"] == 1


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "qwen2_5"])
@pytest.mark.parametrize("prompt_length", [1, 3])
def test_a_tools_output_is_masked_in_the_prompt_and_in_the_completion(name, prompt_length, tmp_path):
    tokenizer, messages = (
        real_templates.tokenizer(name),
        [user("Ask"), calling("Oslo"), result("Rain"), assistant("Wet")],
    )
    row = {"prompt": messages[:prompt_length], "completion": messages[prompt_length:]}

    text = learned(summaries(tmp_path, [row], tokenizer=tokenizer)[0], tokenizer, assistant_only_loss=True)

    assert [word for word in ("Ask", "Oslo", "Rain", "Wet") if word in text] == ["Oslo", "Wet"]


def test_a_rendered_prompt_has_one_bos_from_a_file_and_from_python(tmp_path):
    tokenizer, row = sentencepiece_style(), {"prompt": "<s>Loud cat</s>Help:", "completion": " cat"}
    expected = tokenizer(row["prompt"], add_special_tokens=False).input_ids

    dataset, report = summaries(tmp_path, [row], tokenizer=tokenizer)

    assert dataset[0]["prompt_ids"] == expected and not report.notes
    assert learned([{"text": row["prompt"]}], tokenizer).count("<s>") == 1


@pytest.mark.parametrize("label", [False, "FALSE", 0])
def test_a_response_that_is_labelled_bad_is_not_imitated(label, tmp_path):
    rows = [{"prompt": "a", "completion": "b", "label": one} for one in (type(label)(1), label)]

    with pytest.raises(UserError, match="line 2: the column `label`"):
        summaries(tmp_path, rows)
    for dataset in (rows, Dataset.from_list(rows[::-1]).to_iterable_dataset()):
        with pytest.raises(UserError, match="the column `label`"):
            learned(dataset, tiny_chat.tokenizer(), max_steps=1)


def test_a_label_that_is_the_answer_or_a_class_is_no_verdict():
    Path("facts.csv").write_text("claim,label\nCats sing.,false\n")
    Path("reviews.csv").write_text("prompt,summary,label\nDull film.,Bad.,0\n")

    facts, _ = summaries_from("facts.csv", template="{claim} True?", columns={"completion": "label"})

    assert list(facts["completion"]) == [" false"] and len(summaries_from("reviews.csv")[0]) == 1
