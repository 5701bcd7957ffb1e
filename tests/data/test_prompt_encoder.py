"""The one route from a row to token ids, against the tokenizer's own calls."""

import numpy as np
import pytest
import tiny_chat
import torch
from data_helpers import pythia, sentencepiece_style
from tiny_chat import said

from trl_tldr.data import DataConfig, load_completions
from trl_tldr.data.prompts import ForeignPromptEncoder, PromptEncoder
from trl_tldr.data.references import encode_references
from trl_tldr.errors import UserError


@pytest.mark.parametrize("column", ["input_ids", "prompt_ids"])
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_ids_win_over_text_and_are_taken_as_they_are(column, container):
    ids = PromptEncoder(pythia())({column: container([0, 7, 0]), "prompt": "Cats"})

    assert ids == (0, 7, 0)
    assert {type(token) for token in ids} == {int}


def test_a_special_token_in_plain_text_stays_text_unless_trls_way_is_asked_for():
    tokenizer, row = sentencepiece_style(), {"prompt": "Loud </s> cat"}

    as_text, as_trl = PromptEncoder(tokenizer)(row), PromptEncoder(tokenizer, as_trl=True)(row)

    assert tokenizer.eos_token_id not in as_text
    assert "".join(tokenizer.convert_ids_to_tokens(as_text)) == "<s>▁Loud▁</s>▁cat"
    assert list(as_trl) == tokenizer(row["prompt"]).input_ids


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_messages_end_where_the_assistant_writes(column):
    tokenizer = tiny_chat.tokenizer()

    ids = PromptEncoder(tokenizer)({column: said("cat")})

    assert tokenizer.decode(ids) == "<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(("row", "message"), [({"text": "cat"}, "the columns are text"), ({"prompt": ""}, "is empty")])
def test_a_row_without_a_prompt_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        PromptEncoder(pythia())(row)


def test_a_foreign_model_ignores_the_rows_ids_and_without_a_template_reads_a_transcript():
    ids = ForeignPromptEncoder(pythia())({"prompt": said("cat", "dog", "tea"), "prompt_ids": [5]})

    assert pythia().decode(ids) == "User: cat\n\nAssistant: dog\n\nUser: tea\n\nAssistant:"


def test_a_reference_is_the_finished_conversation_even_if_its_prompt_was_opened_otherwise(tmp_path):
    tokenizer, messages = tiny_chat.tokenizer(), said("cat", "dog")
    folder = tiny_chat.write(str(tmp_path), train=[{"messages": messages}])
    config = DataConfig(completions=folder, validation_fraction=0, chat_template_kwargs={"enable_thinking": False})
    [row], _ = load_completions(config, tokenizer, "train")
    opened = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, enable_thinking=False).input_ids

    [prompt], [completion], texts = encode_references([row | {"prompt_ids": opened}], tokenizer, sampled_from=True)

    assert tokenizer.decode(opened).endswith("Now: ")
    assert [*prompt, *completion] == tokenizer.apply_chat_template(messages).input_ids
    assert texts == ["dog"]
