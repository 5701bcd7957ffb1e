"""What the policy wrote in training can be read afterwards."""

from collections import Counter
from pathlib import Path

import pytest
import tiny
from ppo_helpers import ppo, share_of_w5, tokens_in
from transformers import TrainerCallback

from trl_tldr.errors import UserError
from trl_tldr.runs.rollouts import SavedRollouts

SAVED = SavedRollouts(Path("out/rollouts"))
GROUPS = {"max_steps": 4, "num_generations": 2, "per_device_train_batch_size": 4}
CHECKPOINTS = GROUPS | {"save_strategy": "steps", "save_steps": 2}


def test_each_episode_is_saved_with_its_text_its_rewards_and_its_ending(answer_with):
    answer_with([5, 6, tiny.EOS], [5, 5, 5, 5, 7, 8])
    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "reward_weights": [1, 0.5]}
    rewards = [share_of_w5, lambda completions: [None, 2.0]]

    trainer = ppo(
        settings | {"missing_eos_penalty": 1},
        dataset=[{"prompt": "w2 w3"}],
        reward_model=rewards,
        ref_model=tiny.policy(seed=5),
    )

    first, second = SAVED.read()
    assert first | {"kl": 0} == {
        **{"step": 1, "group": 0, "prompt": "w2 w3", "completion": "w5 w6", "ended": True, "stop_reason": "stop"},
        **{"rewards": {"share_of_w5": 1 / 3, "lambda": None}, "score": pytest.approx(1 / 3), "kl": 0, "tokens": 3},
    }
    assert (second["ended"], second["score"]) == (False, pytest.approx(4 / 6 + 0.5 * 2 - 1))
    assert [(first["kl"] + second["kl"]) / 2] == pytest.approx(tiny.logged(trainer, "objective/kl"), abs=1e-5)


def test_a_chats_prompt_is_saved_as_its_messages():
    messages = [{"role": "user", "content": "w4 w5"}]

    ppo(dataset=[{"prompt": messages}], reward_model=tokens_in)

    assert next(SAVED.read())["prompt"] == messages


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            raise RuntimeError("The power went.")


@pytest.mark.long
@pytest.mark.parametrize("limit", [100, 0.0012])
def test_a_resumed_run_saves_what_an_unbroken_one_does(limit):
    settings = CHECKPOINTS | {"max_rollouts_mb": limit}
    ppo(settings | {"output_dir": "unbroken"})
    with pytest.raises(RuntimeError, match="power"):
        ppo(settings, callbacks=[Crash()])

    ppo(settings | {"resume_from_checkpoint": True})

    assert list(SAVED.read()) == list(SavedRollouts(Path("unbroken/rollouts")).read())
    assert (SAVED.keep_every == 1) == (limit == 100) == (len(list(SAVED.read())) == 16)


def test_a_new_run_sets_the_earlier_runs_rollouts_aside():
    ppo(GROUPS)
    earlier = list(SAVED.read())

    ppo(GROUPS | {"max_steps": 1, "seed": 1})

    assert {row["step"] for row in SAVED.read()} == {1}
    assert list(SavedRollouts(Path("out/earlier-run-1/rollouts")).read()) == earlier


def test_thinning_keeps_whole_groups_from_all_of_the_run():
    for step in range(1, 41):
        groups = range(8 * (step - 1), 8 * step)
        SAVED.add(step, [{"step": step, "group": g, "text": str(7 ** (g + 400 * n))} for g in groups for n in (1, 2)])
        SAVED.thin_to(30_000)

    kept = Counter(row["group"] for row in SAVED.read())
    assert 15_000 < SAVED.size() <= 30_000 and SAVED.keep_every > 1
    assert kept == dict.fromkeys(range(0, 320, SAVED.keep_every), 2)


def test_a_limit_of_zero_saves_none():
    ppo({"max_rollouts_mb": 0})

    assert not SAVED.folder.exists()


def test_a_damaged_file_is_named():
    SAVED.add(1, [{"group": 0}])
    next(SAVED.folder.iterdir()).write_bytes(b"\0" * 20)

    with pytest.raises(UserError, match="step-000001"):
        list(SAVED.read())
