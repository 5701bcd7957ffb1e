import pytest
import tiny
import torch
from scripts.all_trainers import CASES, run
from tiny import assert_close

DEPEND_ON_LAYOUT = {"ppo-process-whitening", "ppo-trl"}

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tiny.run_two_processes(tiny.SCRIPTS / "all_trainers.py", folder)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_both_processes_end_with_equal_weights(ranks, case):
    first, second = (rank[case] for rank in ranks)

    assert first["processes"] == 2 and first["moved"] > 1e-3
    assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_result_of_one_unless_ppo_whitens_per_process(ranks, case):
    alone, together = run(case), ranks[0][case]

    if case in DEPEND_ON_LAYOUT:
        assert tiny.distance(alone["weights"], together["weights"]) > 1e-3
    else:
        for name in ("weights", "losses", "tokens", "offset"):
            assert_close(together[name], alone[name], atol=5e-5, rtol=1e-4)
