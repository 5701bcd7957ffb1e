"""Given the same responses, PPO computes what TRL 1.12 does. TRL 1.12 runs in a process of its own."""

import hashlib
import inspect
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from scripts.trl_112_ppo import CASES, SHARED, models
from tiny import assert_close

from trl_tldr import PPOConfig, PPOTrainer

# 1.12 averages these over padding too, so they agree only where every response has the full length.
COUNT_PADDING = {"policy/approxkl_avg", "policy/entropy_avg", "val/ratio"}
NOT_COMPARABLE = {"eps", "epoch", "val/ratio_var"}


@pytest.fixture(scope="module")
def oracle(request, tmp_path_factory):
    """Its results stay in pytest's cache for as long as the script, the toy models and the libraries are the same."""
    script = tiny.SCRIPTS / "trl_112_ppo.py"
    libraries = [version(name) for name in ("torch", "transformers", "accelerate", "datasets")]
    inputs = script.read_bytes(), Path(tiny.__file__).read_bytes(), libraries, tiny.DEVICE
    kept = request.config.cache.mkdir("trl-1.12-results") / hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not kept.is_file():
        results = tmp_path_factory.mktemp("oracle") / "results.pt"
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(results.parent)
            tiny.run_python(script, results, first_on_path=request.getfixturevalue("trl_112"))
        shutil.move(results, kept)
    return torch.load(kept)


@pytest.mark.parametrize("case", CASES)
def test_rewards_advantages_losses_and_weights(oracle, case, layout, rollouts):
    (architecture, settings), theirs = CASES[case], oracle[case]["rollouts"]
    responses = (rollout["responses"] for rollout in theirs)
    prompts = Dataset.from_dict({"input_ids": [query for rollout in theirs for query in rollout["queries"]]})

    settings, sampler = (
        SHARED | settings | {"train_sampling_strategy": "sequential"},
        tiny.Scripted(lambda _: next(responses)),
    )
    trainer = tiny.trained("ppo", dataset=prompts, settings=settings, sampler=sampler, **models(architecture))

    assert len(theirs) == 2 and theirs[0]["logs"]["policy/clipfrac_avg"] > 0
    for step, expected in enumerate(theirs):
        ours = {name: getattr(rollouts[step], name) for name in ("rewards", "advantages", "returns")}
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
