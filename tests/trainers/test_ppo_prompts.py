"""The forms in which PPO takes prompts, and the tokens that end a response."""

import pytest
import tiny
from datasets import Dataset, DatasetDict
from ppo_helpers import ppo, same_weights

from trl_tldr.errors import UserError

USER = {"role": "user", "content": "w4 w5"}
IN_ORDER = {"train_sampling_strategy": "sequential", "max_steps": 3, "num_generations": 2}


@pytest.mark.parametrize(
    ("row", "tokens"),
    [
        ("w4 w5", (4, 5)),
        ([4, 5], (4, 5)),
        ({"prompt": "w4 w5"}, (4, 5)),
        ({"prompt": [USER]}, (2, 4, 5, 0, 3)),
        ({"messages": [USER]}, (2, 4, 5, 0, 3)),
        ([USER], (2, 4, 5, 0, 3)),
        ({"prompt": [USER, {"role": "assistant", "content": "w9"}]}, (2, 4, 5, 0, 3, 9)),
    ],
)
def test_a_dataset_of_one_prompt_in_any_form_fills_the_batch(row, tokens, rollouts):
    ppo(dataset=[row])

    assert rollouts[0].sequences.prompts == [tokens] * 8


def test_after_messages_a_function_gets_the_response_as_a_message(answer_with):
    seen = []
    answer_with([7, 0])

    ppo(
        {"per_device_train_batch_size": 1},
        dataset=[[USER]],
        reward_model=lambda completions: seen.extend(completions) or [0],
    )

    assert seen == [[{"role": "assistant", "content": "w7"}]]


def test_a_stream_gives_the_run_of_its_rows_in_order_and_resumes():
    settings = IN_ORDER | {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    stream = tiny.prompts(5).to_iterable_dataset()
    whole, streamed = ppo(settings, dataset=tiny.prompts(5)), ppo(settings, dataset=stream)
    resumed = tiny.trainer(
        "ppo", dataset=stream, settings=settings | {"learning_rate": 1e-2, "num_ppo_epochs": 1, "stop_token": "eos"}
    )

    resumed.train("out/checkpoint-2")

    assert same_weights(whole, streamed) and same_weights(whole, resumed)


def test_an_endless_stream_is_read_only_as_far_as_needed():
    class Endless:
        def __iter__(self):
            while True:
                yield {"prompt": "w4"}

    assert ppo({"max_steps": -1, "total_episodes": 16}, dataset=Endless()).state.episode == 16


@pytest.mark.parametrize("source", ["generation config", "stop_token_ids"])
def test_a_response_ends_unpunished_at_any_of_several_stop_tokens(source, rollouts):
    policy, settings = tiny.policy(), {"missing_eos_score": -9.0, "per_device_train_batch_size": 64}
    if source == "generation config":
        policy.generation_config.eos_token_id = [0, 4, 5]
    else:
        settings["stop_token_ids"] = [4, 5]

    ppo(settings, model=policy)

    responses, scores = rollouts[0].sequences.completions, rollouts[0].scores
    assert not any({0, 4, 5} & set(response[:-1]) for response in responses)
    assert {response[-1] for response, score in zip(responses, scores, strict=True) if score != -9} == {0, 4, 5}


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda: [{"prompt": ""}], "A prompt is empty"),
        (lambda: Dataset.from_dict({"prompt": ["w4"] * 99 + [None]}), "row 99 of `train_dataset`"),
        (lambda: iter(["w4"]), "only once"),
        (lambda: DatasetDict(train=Dataset.from_list([{"prompt": "w4"}])), "one split"),
    ],
)
def test_unusable_prompts_are_refused(dataset, message):
    with pytest.raises(UserError, match=message):
        ppo(dataset=dataset())
