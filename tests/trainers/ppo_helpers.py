"""What the tests of PPO's rewards, controls and guard share."""

import tiny


def ppo(settings=None, **arguments):
    defaults = {"max_steps": 1, "learning_rate": 1e-2, "num_ppo_epochs": 1, "stop_token": "eos"}
    return tiny.trained("ppo", settings=defaults | (settings or {}), **arguments)


def tokens_in(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def share_of_w5(completion_ids):
    return [ids.count(5) / len(ids) for ids in completion_ids]


def same_weights(first, second):
    return tiny.distance(tiny.weights(first.model), tiny.weights(second.model)) == 0
