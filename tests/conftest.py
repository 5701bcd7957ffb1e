import os
import subprocess
import sys

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny models lose more to thread hand-overs than they gain."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["packed", "padded"])
def layout(request, monkeypatch):
    """Run with a CPU's layout, and with a GPU's."""
    monkeypatch.setenv("TRL_TLDR_PACK", str(int(request.param == "packed")))
    return request.param


@pytest.fixture(scope="session")
def trl_112(request):
    """A folder that holds TRL 1.12, the last release with PPO, for the `PYTHONPATH` of a subprocess."""
    folder = request.config.cache.mkdir("trl-1.12.0")
    if not (folder / "trl-1.12.0.dist-info").is_dir():
        install = ["install", "--quiet", "--no-deps", "--upgrade", "--target", str(folder), "trl==1.12.0"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder
