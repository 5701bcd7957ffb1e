"""Two real processes under each shipped engine, beside one process without any."""

from importlib.util import find_spec

import pytest
import tiny
import torch
from scripts.all_trainers import build, run
from scripts.engines import CASES, RESUMED
from tiny import assert_close

from trl_tldr.cli import main
from trl_tldr.models.weights.loading import load_policy, load_weights

needs_deepspeed = pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs the deepspeed extra")
ENGINES = [pytest.param("zero2", marks=needs_deepspeed), pytest.param("zero3", marks=needs_deepspeed), "fsdp2"]


@pytest.mark.long
@pytest.mark.parametrize("engine", ENGINES[1:])
def test_a_ppo_run_under_a_sharding_engine_gives_the_weights_of_one_process(engine):
    tiny.launch(engine, tiny.SCRIPTS / "engines.py", "ppo-grouped")

    together = torch.load("rank-0.pt")

    assert together["sharded"] and together["ppo-grouped"]["processes"] == 2
    assert_close(together["ppo-grouped"]["weights"], run("ppo-grouped")["weights"], atol=5e-5, rtol=1e-4)


@pytest.fixture(scope="module", params=ENGINES)
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tiny.launch(request.param, tiny.SCRIPTS / "engines.py")
    ranks = [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)]
    assert ranks[0]["engine"] == ("FSDP" if request.param == "fsdp2" else "DEEPSPEED")
    assert ranks[0]["sharded"] == (request.param != "zero2")
    return folder, *ranks


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_engine_gives_the_result_of_one_process(launched, case):
    _, first, second = launched

    alone = run(case)

    assert first[case]["processes"] == 2 and first[case]["moved"] > 1e-3
    assert_close(first[case], second[case], atol=0, rtol=0)
    for name in ("weights", "losses", "tokens", "offset"):
        assert_close(first[case][name], alone[name], atol=5e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_what_an_engine_saves_loads_without_it(launched, case):
    folder, first, _ = launched
    trainer = build(case, **({"odin": False} if case == "reward-odin" else {}))

    load_weights(getattr(trainer, "policy_model", trainer.model), folder / case)
    if case.startswith("ppo"):
        load_weights(trainer.value_model, folder / case / "critic")

    assert_close(trainer.model.state_dict(), first[case]["weights"], atol=1e-7 * (case == "reward-odin"), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", RESUMED)
def test_a_resumed_run_equals_an_unbroken_one(launched, case):
    _, first, _ = launched

    assert_close(first["resumed"][case], first[case]["weights"], atol=1e-6, rtol=0)


@pytest.mark.slow
def test_ppo_takes_models_that_zero3_divided_on_loading(launched):
    folder, first, _ = launched
    was_sharded, weights = first["loaded"]

    assert was_sharded == folder.name.startswith("zero3")
    assert_close(weights, first["ppo"]["weights"], atol=1e-6, rtol=0)


@pytest.mark.slow
def test_in_bf16_with_offloaded_frozen_models_kl_starts_at_zero_and_grows(launched):
    start, *_, end = launched[1]["kl"]

    assert start == 0 < end


@pytest.mark.slow
def test_a_checkpoint_of_another_engine_is_refused(launched):
    with pytest.raises(ValueError, match="Launch it as before"):
        build("ppo-grouped").train(str(launched[0] / "resumed-ppo-grouped/checkpoint-1"))


@pytest.mark.slow
def test_an_adapter_that_an_engine_saves_exports_with_its_base(launched, tmp_path):
    folder, first, _ = launched
    trained = build("dpo-lora").model
    trained.load_state_dict(first["dpo-lora"]["weights"])

    assert main(["export", str(folder / "dpo-lora"), str(tmp_path / "plain")]) == 0

    ids = torch.tensor([[2, 3, 4, 5]])
    assert_close(load_policy(str(tmp_path / "plain"))(ids).logits, trained(ids).logits, atol=1e-4, rtol=1e-4)
