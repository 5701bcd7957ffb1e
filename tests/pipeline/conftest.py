import shutil
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import tiny
from tiny_runs import alter_responses, run_in, save_base_model


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A folder with `base`, `tiny.yaml` and its finished `run`."""
    folder = tmp_path_factory.mktemp("original")
    save_base_model(folder / "base")
    return run_in(folder, folder / "base")


@pytest.fixture(scope="session")
def with_lora(original, tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("lora"), original / "base", "lora: {r: 4}\n")


@pytest.fixture
def recipe(original):
    shutil.copy(original / "tiny.yaml", "tiny.yaml")


@pytest.fixture
def finished(original, recipe):
    shutil.copytree(original / "run", "run")


@pytest.fixture
def all_end(monkeypatch):
    """A tiny model's responses do not by themselves, and would all get one score."""
    alter_responses(monkeypatch, lambda ids: (*ids[:-1], tiny.EOS))


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@contextmanager
def blank_chart(charts, title, *_, **__):
    yield (axes := MagicMock())
    if any(name in ("plot", "errorbar", "scatter", "hist", "bar") for name, *_ in axes.method_calls):
        charts.append({"title": title, "source": "data:,"})


@pytest.fixture(autouse=True)
def without_charts(request, monkeypatch):
    """Drawing them would take longer than a tiny run. Their figures and the rest of the page are still worked out."""
    is_looked_at = request.module.__name__ == "test_report" or "browser" in request.fixturenames
    if not is_looked_at and not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("trl_tldr.report.charts._drawing", blank_chart)
