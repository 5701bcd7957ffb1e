"""Given the same responses, PPO computes what TRL 1.12 does. TRL 1.12 runs live, in a process of its own."""

import inspect

import pytest
import tiny
import torch
from datasets import Dataset
from scripts.trl_112_ppo import CASES, SHARED, models
from tiny import assert_close

from trl_tldr import PPOConfig, PPOTrainer
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Response
from trl_tldr.trainers.ppo import trainer as loop

# 1.12 averages these over padding too, so they agree only where every response has the full length.
COUNT_PADDING = {"policy/approxkl_avg", "policy/entropy_avg", "val/ratio"}
NOT_COMPARABLE = {"eps", "epoch", "val/ratio_var"}


@pytest.fixture(scope="module")
def oracle(trl_112, tmp_path_factory):
    results = tmp_path_factory.mktemp("oracle") / "results.pt"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(results.parent)
        tiny.run_python(tiny.SCRIPTS / "trl_112_ppo.py", results, first_on_path=trl_112)
    return torch.load(results)


@pytest.mark.parametrize("case", CASES)
def test_rewards_advantages_losses_and_weights(oracle, case, layout, monkeypatch):
    (architecture, settings), rollouts = CASES[case], oracle[case]["rollouts"]
    responses, rewards, advantages = iter(rollouts), [], []
    gae, whole = loop.generalized_advantages, PPOTrainer._advantages
    monkeypatch.setattr(
        NativeSampler, "sample", lambda *_: [Response(tuple(row), ()) for row in next(responses)["responses"]]
    )
    monkeypatch.setattr(loop, "generalized_advantages", lambda r, *rest: rewards.append(r) or gae(r, *rest))
    monkeypatch.setattr(PPOTrainer, "_advantages", lambda *args: advantages.append(whole(*args)) or advantages[-1])
    prompts = Dataset.from_dict({"input_ids": [query for rollout in rollouts for query in rollout["queries"]]})

    settings = SHARED | settings | {"train_sampling_strategy": "sequential"}
    trainer = tiny.trained("ppo", dataset=prompts, settings=settings, **models(architecture))

    assert len(rollouts) == 2 and rollouts[0]["logs"]["policy/clipfrac_avg"] > 0
    for step, expected in enumerate(rollouts):
        ours = {"rewards": rewards[step], "advantages": advantages[step][0], "returns": advantages[step][1]}
        assert_close(ours, {name: expected[name] for name in ours}, atol=2e-4, rtol=1e-4)
        logs = trainer.state.log_history[step]
        assert logs.keys() >= expected["logs"].keys()
        for name in expected["logs"].keys() - NOT_COMPARABLE - (set() if case == "defaults" else COUNT_PADDING):
            assert logs[name] == pytest.approx(expected["logs"][name], abs=1e-4, rel=1e-4), name
    assert tiny.distance(oracle[case]["policy"], tiny.weights(tiny.policy(architecture))) > 1e-2
    assert_close(tiny.weights(trainer.policy_model), oracle[case]["policy"], atol=5e-5, rtol=0)
    assert_close(tiny.weights(trainer.value_model), oracle[case]["critic"], atol=5e-5, rtol=0)


def test_constructor_and_config_are_those_of_trl(oracle):
    ours = {name: spec.default for name, spec in PPOConfig.__dataclass_fields__.items()}

    assert {name: ours[name] for name in oracle["fields"]} == oracle["fields"]
    assert list(inspect.signature(PPOTrainer.__init__).parameters)[:13] == oracle["arguments"]
