import gc
import json
import os
import subprocess
import sys
import tempfile

import pytest

import trl_tldr

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
TRACKIO_FOLDER = tempfile.TemporaryDirectory()  # Trackio reads the variable when TRL imports it
os.environ["TRACKIO_DIR"] = TRACKIO_FOLDER.name


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny models lose more to thread hand-overs than they gain."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """Every `train()` collects garbage, which would walk all that the libraries' imports have made."""
    for name in trl_tldr.__all__:
        getattr(trl_tldr, name)
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["packed", "padded"])
def layout(request, monkeypatch):
    """Run with packed passes, and with the plain ones of a model that cannot be packed."""
    monkeypatch.setenv("TRL_TLDR_PACK", str(int(request.param == "packed")))
    return request.param


@pytest.fixture(scope="session")
def trl_112(request):
    """A folder that holds TRL 1.12, the last release with PPO, for the `PYTHONPATH` of a subprocess."""
    if brought := os.environ.get("TRL_TLDR_OLD_TRL"):  # for a machine without a network
        return brought
    folder = request.config.cache.mkdir("trl-1.12.0")
    if not (folder / "trl-1.12.0.dist-info").is_dir():
        install = ["install", "--quiet", "--no-deps", "--upgrade", "--target", str(folder), "trl==1.12.0"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


@pytest.fixture
def server(monkeypatch):
    """A judge's server that prefers answers with "good" in them, until its `respond` is replaced."""
    import chat_server

    with chat_server.serving() as running:
        monkeypatch.setenv("OPENAI_API_KEY", chat_server.KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        yield running


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hub, on loopback."""
    import hub_stand_in

    with hub_stand_in.serving(monkeypatch, tmp_path / "cache") as running:
        yield running


@pytest.fixture
def printed_json(capsys):
    """Runs a command with --json, and gives what it printed."""
    from trl_tldr.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="session", autouse=True)
def scratch_datasets_cache(tmp_path_factory):
    """Keeps tokenised splits out of the user's cache, in this process and in those that it starts."""
    import datasets

    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")
    os.environ["HF_DATASETS_CACHE"] = str(datasets.config.HF_DATASETS_CACHE)
