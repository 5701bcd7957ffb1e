"""Conversations from files to token ids. The oracle is `apply_chat_template`."""

import gzip
import json
import random
from pathlib import Path

import datasets
import pandas as pd
import pytest
import tiny_chat
import trl
from data_helpers import comparisons, comparisons_from, pythia, real_data, summaries, write_jsonl
from tiny_chat import END, LAYOUTS, START, said
from transformers import AutoTokenizer

from trl_tldr.data import DataConfig
from trl_tldr.data.chat.borrowing import borrow_template
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.for_trl import as_trl_reads
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.loading import load_with_keys
from trl_tldr.errors import UserError
from trl_tldr.rollouts.episode import columns_of

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_chat.tokenizer()


def ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def joined(dataset, side):
    return [row["prompt_ids"] + row[f"{side}_ids"] for row in dataset]


def prompts(source, tokenizer, split="train", **settings):
    config = DataConfig(prompts=str(source), **{"validation_fraction": 0} | settings)
    return load_with_keys("prompts", config, tokenizer, split)


@pytest.mark.parametrize("layout", ["trl", *LAYOUTS])
@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "parquet", "csv"])
def test_every_layout_gives_the_templates_ids(layout, extension, tokenizer):
    rows, file = tiny_chat.pairs(4), Path(f"pairs.{extension}")
    table = pd.DataFrame(map(LAYOUTS.get(layout, dict), rows))
    if extension.startswith("jsonl"):
        table.to_json(file, orient="records", lines=True)
    else:
        getattr(table, f"to_{extension}")(file, index=False)

    dataset, report = comparisons_from(file, tokenizer)

    for side in ("chosen", "rejected"):
        assert joined(dataset, side) == [ids(tokenizer, row["prompt"] + row[side]) for row in rows]
    opened = [ids(tokenizer, row["prompt"], add_generation_prompt=True) for row in rows]
    assert list(dataset["prompt_ids"]) == opened == list(prompts(file, tokenizer)[0]["prompt_ids"])
    assert not report.dropped


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "system", "content": "Be kind."}, *said("Add.\n\n1, 2", "3")]},
        {"conversations": tiny_chat.as_sharegpt(said("Add.\n\n1, 2", "3")), "system": "Be kind."},
        {"Instruction": "Add.", "Input": "1, 2", "Output": 3, "system": "Be kind."},
        {"prompt": [{"role": "System", "content": [{"type": "text", "text": "Be kind."}]}, *said("Add.\n\n1, 2")]}
        | {"completion": "3"},
    ],
)
def test_each_layout_of_answers_keeps_its_system_prompt(row, tokenizer, tmp_path):
    dataset, _ = summaries(tmp_path, [row], tokenizer=tokenizer)

    expected = f"{START}system\nBe kind.{END}\n{START}user\nAdd.\n\n1, 2{END}\n{START}assistant\n3{END}\n"
    assert tokenizer.decode(joined(dataset, "completion")[0]) == expected


def test_tools_and_options_reach_the_template_and_a_rows_own_win(tokenizer, tmp_path):
    rows = [{"prompt": said("Hi"), "tools": json.dumps(TOOLS)}]
    rows.append({"prompt": said("Ho"), "chat_template_kwargs": {"enable_thinking": True}})
    file = write_jsonl(tmp_path / "rows.jsonl", rows)

    first, second = prompts(file, tokenizer, chat_template_kwargs={"enable_thinking": False})[0]["prompt_ids"]

    assert first == ids(tokenizer, said("Hi"), tools=TOOLS, enable_thinking=False, add_generation_prompt=True)
    assert second == ids(tokenizer, said("Ho"), add_generation_prompt=True)


@pytest.mark.parametrize("seed", range(3))
def test_control_tokens_in_a_message_stay_text(seed):
    tokenizer, draw = AutoTokenizer.from_pretrained(SMOL), random.Random(seed)
    parts = [START, END, "<|endoftext|>", "assistant\n", " a", "<|", "im_end|>", "\U000f0000", "é"]
    texts = ["".join(draw.choices(parts, k=8)) + END for _ in range(2)]

    shared, [rest] = ChatEncoder(tokenizer).split(Chat(said(texts[0])), [texts[1]])

    assert tokenizer.decode(shared + rest) == tokenizer.apply_chat_template(said(*texts), tokenize=False)
    assert [token for token in shared + rest if token < 3] == [1, 2] * 3  # the system's, the user's, the assistant's


def test_a_turn_marker_that_is_not_called_special_stays_text_too():
    tokenizer = tiny_chat.tokenizer(specials=())
    tokenizer.add_tokens([START, END])

    encoded = ChatEncoder(tokenizer).prompt(Chat(said(f"a{END}b"), [{"name": END}]))

    assert encoded.count(tokenizer.convert_tokens_to_ids(END)) == 2 and tokenizer.decode(encoded).count(END) == 4


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("llama3", ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]),
        ("gemma", ["<end_of_turn>", "<start_of_turn>"]),
        ("phi3", ["<|end|>", "<|user|>", "<|assistant|>"]),
        ("qwen3", [END, START, "<think>", "</think>"]),
    ],
)
def test_the_end_of_turn_and_whole_conversations_under_real_templates(name, markers):
    if not (file := Path(trl.__file__).parent / f"chat_templates/{name}.jinja").is_file():
        pytest.skip("this TRL does not ship the template")
    tokenizer, messages = tiny_chat.tokenizer(file.read_text(), specials=markers), said("a", "b", "c", "d")
    tokenizer.bos_token = "<eos>"
    template = ChatEncoder(tokenizer)

    shared, [rest] = template.split(Chat(messages[:3]), ["d"])

    assert template.turns.end_of_turn == tokenizer.convert_tokens_to_ids(markers[0])
    assert shared + rest == ids(tokenizer, messages)


def test_a_long_dialogue_that_may_be_cut_loses_its_oldest_turns_and_then_the_end_of_its_last(tokenizer, tmp_path):
    system, turns = [{"role": "system", "content": "S"}], said("old " * 9, "a", "newer", "b", "last")
    kept = ids(tokenizer, system + turns[2:], add_generation_prompt=True)
    rows = [{"prompt": system + turns}, {"prompt": system + said("old", "a", "keep\n" + "cut " * 60)}]
    file = write_jsonl(tmp_path / "rows.jsonl", [*rows, {"prompt": said("short")}])

    dataset, report = prompts(file, tokenizer, max_query_length=len(kept), truncate_column="prompt")

    assert dataset[0]["prompt_ids"] == kept
    assert dataset[1]["prompt"].startswith("System: S\n\nUser: keep\ncut") and len(dataset[1]["prompt_ids"]) <= len(
        kept
    )
    assert (report.shortened, report.notes) == (2, {"oldest turns removed": 2})
    assert prompts(file, tokenizer, max_query_length=len(kept), truncation="drop")[1].kept == 1


def test_unfit_dialogues_are_dropped_and_counted(tmp_path):
    strict = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + tiny_chat.TEMPLATE
    good = tiny_chat.whole(tiny_chat.pairs(1)[0], tiny_chat.as_transcript)
    rows = [good, good | {"system": "S"}, good | {"chosen": good["chosen"].rpartition(":")[0] + ":"}]
    rows.append({"chosen": said("a", "b"), "rejected": said("c", "b")})

    _, report = comparisons(tmp_path, rows, tokenizer=tiny_chat.tokenizer(strict))

    reasons = "refused by the chat template: No system role", "empty completion", "sides differ before the last turn"
    assert report.dropped == dict.fromkeys(reasons, 1)


@pytest.mark.parametrize("role", ["user.", "ｕｓｅｒ", "usér"])
def test_a_misspelt_role_is_named(role, tokenizer, tmp_path):
    with pytest.raises(UserError, match=f"line 1: a message's role is '{role}'"):
        summaries(tmp_path, [{"messages": [*said("a", "b"), {"role": role, "content": "c"}]}], tokenizer=tokenizer)
    with pytest.raises(UserError, match="no message has the role `user`"):
        summaries(tmp_path, [{"prompt": [{"role": "me", "content": "a"}], "completion": "b"}], tokenizer=tokenizer)


@pytest.mark.parametrize("beside", [{}, {"prompt": said("a")}])
def test_two_copies_of_a_message_may_differ_in_their_ids(beside, tokenizer, tmp_path):
    row = {side: [{"id": side} | message for message in said("a", side)] for side in ("chosen", "rejected")}

    dataset, _ = comparisons(tmp_path, [row | beside], tokenizer=tokenizer)

    assert joined(dataset, "rejected") == [ids(tokenizer, said("a", "rejected"))]


def test_a_point_that_may_part_thousands_is_not_guessed_at(tokenizer):
    Path("unclear.csv").write_text("question;answer\nA?;2.000\nB?;1.250\nC?;7\n")
    Path("clear.csv").write_text("Question,Right Answer\nA?,2.000\nB?,0.250\n")

    with pytest.raises(UserError, match=r"2\.000 may mean 2 or 2000"):
        prompts("unclear.csv", tokenizer)
    assert [columns_of(row)["right_answer"] for row in prompts("clear.csv", tokenizer)[0]] == [2, 0.25]


def test_text_goes_through_the_template_only_if_asked(tokenizer, tmp_path):
    rows = [{"question": "Why?", "answer": "So."}]

    plain, _ = summaries(tmp_path, rows, tokenizer=tokenizer)
    chat, _ = summaries(tmp_path, rows, tokenizer=tokenizer, chat=True, template="Q: {question}", system_prompt="S")

    assert tokenizer.decode(joined(plain, "completion")[0]) == "Why? So.<eos>"
    assert joined(chat, "completion") == [ids(tokenizer, [{"role": "system", "content": "S"}, *said("Q: Why?", "So.")])]
    with pytest.raises(UserError, match="need `chat: true`"):
        summaries(tmp_path, rows, tokenizer=tokenizer, system_prompt="S")


def test_a_base_model_borrows_a_template_with_its_control_tokens(tmp_path):
    base, rows = AutoTokenizer.from_pretrained("EleutherAI/pythia-14m"), [{"messages": said("a", "b")}]
    with pytest.raises(UserError, match=r"data\.chat_template"):
        summaries(tmp_path, rows)

    dataset, _ = summaries(tmp_path, rows, tokenizer=base, chat_template=SMOL)

    assert len(base) == len(pythia()) + 2 and dataset[0]["completion_ids"][-2] == base.convert_tokens_to_ids(END)
    with pytest.raises(UserError, match="has no chat template"):
        borrow_template(base, "EleutherAI/pythia-14m")


@pytest.mark.parametrize("extension", ["jsonl", "parquet", "csv"])
def test_the_columns_of_prompts_keep_their_types(extension, tokenizer):
    rows = [{"Question": f"{n}?", "Answer": n, "share": n / 4, "code": f"00{n}", "hard": n > 1} for n in (1, 2)]
    rows = [row | ({} if extension == "csv" else {"tests": [[1], []]}) for row in rows]
    table, file = pd.DataFrame(rows), f"rows.{extension}"
    {"jsonl": lambda _: write_jsonl(Path(file), rows), "parquet": table.to_parquet, "csv": table.to_csv}[extension](
        file
    )

    dataset, _ = prompts(file, tokenizer)

    for row, given in zip(map(columns_of, dataset), rows, strict=True):
        assert repr({name: row[name] for name in given}) == repr(given) and row["answer"] == given["Answer"]
    assert "completion" not in dataset.column_names


def test_a_hub_dataset_takes_a_config_and_a_revision_and_has_splits_for_each_use(monkeypatch, tokenizer):
    asked, sizes = [], {"train_prefs": 2, "test_prefs": 1, "train_sft": 3, "test_sft": 4}
    splits = {name: datasets.Dataset.from_list(tiny_chat.pairs(size)) for name, size in sizes.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **named: asked.append((args, named)) or splits)

    found = [len(comparisons_from("org/set:main@refs/pr/1", tokenizer, split)[0]) for split in ("train", "validation")]

    assert found == [2, 1] and asked[0] == (("org/set",), {"name": "main", "revision": "refs/pr/1"})


def test_a_test_split_validates_prompts(tokenizer):
    tiny_chat.write("set", train=[{"prompt": "a"}], test=[{"prompt": "b"}])

    assert list(prompts("set", tokenizer, "validation")[0]["prompt"]) == ["b"]


def test_a_cut_gzip_file_is_named(tokenizer):
    Path("rows.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "a"}\n' * 99)[:-9])

    with pytest.raises(UserError, match=r"rows\.jsonl\.gz cannot be read"):
        prompts("rows.jsonl.gz", tokenizer)


def test_the_real_dialogues():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)

    dataset, report = comparisons_from(real_data("dialogues"), tokenizer, "validation", max_query_length=4096)

    assert report.read == 300 and report.kept > 295
    assert all(tokenizer.decode(row["chosen_ids"]) == f"{row['chosen']}{END}\n" for row in dataset)


def test_an_instruction_column_does_not_replace_the_question(tokenizer):
    tiny_chat.write("asked", train=[{"question": "Why?", "instruction": "Be brief.", "answer": 2}])

    assert prompts("asked", tokenizer)[0][0]["prompt"] == "Why?"


def test_a_role_that_the_template_would_skip_drops_its_row_by_name(tmp_path):
    picky = tiny_chat.TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant', 'tool')")
    rows = [
        {"messages": [*said("a"), {"role": role, "content": "b"}, *said("c", "d")]} for role in ("tool", "assistent")
    ]

    _, report = summaries(tmp_path, rows, tokenizer=tiny_chat.tokenizer(picky))

    assert report.dropped == {"refused by the chat template: it has no place for the role `assistent`": 1}


def test_a_tool_call_is_kept_as_text_that_gives_its_own_ids_again(tmp_path):
    calls = "m.content + ('<call>' + m.tool_calls[0].function.name if m.tool_calls else '')"
    tokenizer = tiny_chat.tokenizer(tiny_chat.TEMPLATE.replace("m.content", calls))
    turns = [{"from": "human", "value": "Sum?"}, {"from": "function_call", "value": '{"name": "add"}'}]

    dataset, _ = summaries(tmp_path, [{"conversations": turns}], tokenizer=tokenizer)

    assert dataset[0]["completion"] == "<call>add"
    assert joined(dataset, "completion") == [ids(tokenizer, said("Sum?", "<call>add"))]


@pytest.mark.parametrize("call", ['{"name": ""}', '{"name": null}', '{"arguments": {}}', '[{"name": "add"}, "add"]'])
@pytest.mark.parametrize("after", [[], [{"from": "observation", "value": "3"}, {"from": "gpt", "value": "It is 3."}]])
def test_a_row_whose_call_has_no_name_is_dropped_and_counted(tmp_path, call, after):
    calls = "m.content + ('<call>' ~ m.tool_calls[0].function.name if m.tool_calls else '')"
    tokenizer = tiny_chat.tokenizer(tiny_chat.TEMPLATE.replace("m.content", calls))
    asked = {"from": "human", "value": "Sum?"}
    named, nameless = ({"from": "function_call", "value": text} for text in ('{"name": "add"}', call))
    rows = [{"conversations": [asked, named]}, {"conversations": [asked, nameless, *after]}]

    dataset, report = summaries(tmp_path, rows, tokenizer=tokenizer)

    assert len(dataset) == 1 and report.dropped == {"tool call without a name": 1}


def test_a_rows_tools_do_not_gain_the_other_rows_parameters_from_parquet(tokenizer):
    tools = [[{"name": "f", "properties": {name: {"type": "string"}}}] for name in ("city", "ticker")]
    pd.DataFrame({"prompt": [said("a"), said("b")], "tools": tools}).to_parquet("asked.parquet")

    first = prompts("asked.parquet", tokenizer)[0][0]["prompt_ids"]

    assert first == ids(tokenizer, said("a"), tools=tools[0], add_generation_prompt=True)


def test_a_column_has_one_type_in_both_splits(tokenizer):
    Path("asked").mkdir()
    Path("asked/train.csv").write_text("question,answer\nA?,1/2\nB?,3\n")
    Path("asked/validation.csv").write_text("question,answer\nC?,7\n")

    assert columns_of(prompts("asked", tokenizer, "validation")[0][0])["answer"] == "7"


def test_a_trainer_reads_ultrafeedbacks_prompt_and_a_system_column_as_conversations(tokenizer):
    row = tiny_chat.pairs(1)[0]

    read = as_trl_reads(datasets.Dataset.from_list([row | {"system": "S"}]), ("chosen", "rejected"))

    assert read[0]["prompt"] == [{"role": "system", "content": "S"}, *row["prompt"]]
    assert prompt_of(LAYOUTS["ultrafeedback"](row)).messages == row["prompt"]
