"""The architecture page's extensions, run as they are printed."""

import json
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import tiny
from tiny_runs import stages

from trl_tldr import kinds, load_policy
from trl_tldr.cli import main
from trl_tldr.objectives import ESTIMATORS, LOSSES

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")


@pytest.fixture
def extended(monkeypatch):
    rows, row, stage = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    module = ModuleType("trl_tldr.pipeline.stages.soup")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for table, name in ((ESTIMATORS, "above_median"), (LOSSES, "reinforce"), (kinds.KINDS, "soup")):
        monkeypatch.setitem(table, name, None)  # so that the row goes when the test ends
    for code, names in ((rows, {}), (row, dict(vars(kinds))), (stage, vars(module))):
        exec(code, names)


@pytest.mark.long
def test_an_estimator_a_loss_and_a_kind_of_stage_need_nothing_more(finished, extended):
    sections = {"median": {"kind": "ppo", "advantage_estimator": "above_median", "missing_eos_penalty": 1}}
    sections["median"]["loss_type"] = "reinforce"
    sections["soup"] = {"of": ["median", "dpo"]}
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "stages": ["soup", "median", "eval"]} | sections))

    assert main(["run", "mine.yaml"]) == main(["report", "run"]) == main(["plan", "mine.yaml"]) == 0

    sft, median, dpo, soup = (tiny.weights(load_policy(f"run/{name}")) for name in ("sft", "median", "dpo", "soup"))
    tiny.assert_close(soup, {name: (median[name] + dpo[name]) / 2 for name in soup})
    assert tiny.distance(median, sft) > 0 < stages()["eval"]["policies"]["soup"]["kl"]
    assert ">Soup<" in Path("run/report.html").read_text()


def test_on_policy_the_pages_loss_has_the_clipped_losss_gradient_and_afterwards_another(extended):
    settings = {"advantage_estimator": "above_median", "num_generations": 4, "max_steps": 1, "num_ppo_epochs": 2}
    ours, clipped = tiny.Gradients(), tiny.Gradients()

    tiny.trained("ppo", settings=settings | {"loss_type": "reinforce", "learning_rate": 0.1}, callbacks=[ours])
    tiny.trained("ppo", settings=settings | {"learning_rate": 0.1}, callbacks=[clipped])

    assert tiny.distance(ours.steps[0], clipped.steps[0]) < 1e-6 < 1e-3 < tiny.distance(ours.steps[1], clipped.steps[1])
