"""The package as users get it: in new environments, outside the checkout."""

import json
import os
import subprocess
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]


def call(program, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run([f"new/bin/{program}", *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.fixture(autouse=True)
def new_environment(in_scratch_folder):
    venv.create("new", with_pip=True)
    call("pip", "install", f"torch=={version('torch').partition('+')[0]}")


def assert_quickstart_runs():
    call("trl_tldr", "run", "quickstart")
    stages = json.loads(Path("runs/quickstart/summary.json").read_text())["stages"]
    assert list(stages) == ["sft", "reward", "ppo", "dpo", "eval"] and Path("runs/quickstart/report.html").is_file()


def test_the_wheel_upgrades_nothing_beside_trl_112_and_runs_the_quickstart():
    call("pip", "install", "-r", CHECKOUT / ".ci/oldest.txt")
    call("pip", "wheel", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
    before = set(call("pip", "freeze").splitlines())

    call("pip", "install", *Path("dist").glob("*.whl"))

    assert "trl==1.12.0" in before and before < set(call("pip", "freeze").splitlines())
    assert_quickstart_runs()


def test_a_git_url_installs_and_runs_the_quickstart():
    call("pip", "install", f"git+{CHECKOUT.as_uri()}")

    assert_quickstart_runs()
