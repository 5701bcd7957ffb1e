"""The real trackers, each with a local folder for its data. A test skips where its tracker is not installed."""

import gc
import json
from pathlib import Path

import pytest
import tiny
from hub_stand_in import TOKEN
from tiny_runs import rows, stages

from trl_tldr import SFTConfig
from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.publish.trackers import MLflowNames

PUSHING = {"push_to_hub": True, "hub_model_id": "tiny", "save_strategy": "steps", "max_steps": 1}
OF_NO_REPOSITORY = {"/api/repos/create", "/api/validate-yaml", "/api/whoami-v2"}


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # so that what MLflow puts there is undone
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_experiment("mine")
    return mlflow


@pytest.fixture
def trackio(hub, monkeypatch, tmp_path):
    trackio = pytest.importorskip("trackio")
    for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
        monkeypatch.delenv(name, raising=False)
    return trackio


def runs_in(mlflow):
    mlflow.flush_async_logging()
    found = mlflow.search_runs(experiment_names=["mine"], output_format="list")
    return {run.info.run_name: run for run in found}


def table_in(mlflow, run, name):
    return mlflow.load_table(name, run_ids=[run.info.run_id])


def test_mlflow_gets_every_figure_of_training_the_evaluation_and_the_samples(mlflow, recipe):
    arguments = ["--trainer.report_to=mlflow", "--trainer.logging_steps=1", "--ppo.num_sample_generations=1"]

    assert main(["run", "tiny.yaml", *arguments]) == 0

    runs = runs_in(mlflow)
    assert runs.keys() == {f"run-{stage}" for stage in stages()}
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    logged, last = runs["run-ppo"].data.metrics, stages()["ppo"]["last_log"]
    assert (logged["loss_"], logged["loss/policy_avg"]) == (last["loss"], last["loss/policy_avg"])
    assert last.keys() - logged.keys() == {"loss", "step"} and "loss" in runs["run-sft"].data.metrics
    ppo = stages()["eval"]["policies"]["ppo"]
    assert runs["run-eval"].data.metrics["eval/policies/ppo/score"] == ppo["score"]
    written = [row["summary"] for row in rows("run/eval/samples-ppo.jsonl")]
    assert list(table_in(mlflow, runs["run-eval"], "samples/ppo.json")["summary"]) == written
    [samples] = mlflow.MlflowClient().list_artifacts(runs["run-ppo"].info.run_id, "completions")[:1]
    assert "model response" in table_in(mlflow, runs["run-ppo"], samples.path)


def test_an_earlier_trainer_neither_ends_nor_adds_an_mlflow_run(mlflow):
    settings = {"report_to": "mlflow", "max_steps": 1}
    trainer = tiny.trained("sft", settings=settings | {"run_name": "first"}, eval_dataset=tiny.completions())
    loss = trainer.evaluate()["eval_loss"]
    assert mlflow.active_run() is None

    with mlflow.start_run(run_name="second"):
        del trainer
        gc.collect()
        assert mlflow.active_run() is not None

    assert runs_in(mlflow).keys() == {"first", "second"} and runs_in(mlflow)["first"].data.metrics["eval_loss"] == loss


def test_a_stage_that_fails_ends_its_mlflow_run_as_failed(mlflow, recipe, monkeypatch):
    monkeypatch.setattr("trl_tldr.SFTTrainer.training_step", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        main(["sft", "tiny.yaml", "--trainer.report_to=mlflow"])

    assert mlflow.active_run() is None and runs_in(mlflow)["run-sft"].info.status == "FAILED"


def test_mlflows_file_store_takes_any_names_in_any_order(mlflow):
    names, steps = MLflowNames(), [["a", "b/c", "pass@1", "pass_1"], ["a/b", "b", "b_", "../c", "d//e", "长度", "质量"]]
    given = {}

    with mlflow.start_run(run_name="names"):
        for step in steps:
            figures = names.fit({name: float(len(given) + number) for number, name in enumerate(step)})
            mlflow.log_metrics(figures)
            given |= figures

    assert runs_in(mlflow)["names"].data.metrics == given and len(given) == 11


@pytest.mark.parametrize("private", [None, True])
def test_a_push_with_trackio_reaches_the_named_repository_and_nothing_else(hub, trackio, private):
    settings = PUSHING | {"report_to": "trackio", "hub_private_repo": private, "num_sample_generations": 1}

    tiny.trained("ppo", settings=settings, eval_dataset=tiny.prompts()).push_to_hub()

    assert {path for path in hub.requests if "owner/tiny" not in path} <= OF_NO_REPOSITORY
    assert hub.private == {"owner/tiny": bool(private)} and "model.safetensors" in hub.repositories["owner/tiny"]


def test_a_recipe_with_trackio_keeps_its_figures_local(hub, trackio, recipe, tmp_path):
    from trackio.sqlite_storage import SQLiteStorage

    project = tmp_path.name
    pushing = ["--dpo.push_to_hub", "--dpo.hub_strategy=every_save", "--dpo.hub_private_repo"]
    tracking = ["--trainer.report_to=trackio", f"--trainer.project={project}"]

    assert main(["run", "tiny.yaml", "--stages=sft,dpo,eval", *pushing, *tracking]) == 0

    assert {path for path in hub.requests if "owner/run-dpo" not in path} <= OF_NO_REPOSITORY
    assert list(hub.repositories) == ["owner/run-dpo"]
    assert set(SQLiteStorage.get_runs(project)) == {"run-sft", "run-dpo", "run-eval"}
    assert "samples/dpo" in json.dumps(SQLiteStorage.get_logs(project, "run-eval"))


def test_a_static_space_is_made_only_by_name_and_never_for_a_private_run():
    assert SFTConfig(**tiny.QUIET, trackio_space_id="me/live").trackio_static_space_id is False
    assert SFTConfig(**tiny.QUIET, trackio_static_space_id="me/logs").trackio_static_space_id == "me/logs"
    with pytest.raises(UserError, match="always public"):
        SFTConfig(**tiny.QUIET, trackio_static_space_id="me/logs", hub_private_repo=True)


def test_logging_the_model_to_wandb_pushes_no_other_file_and_saves_no_token(hub, monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "LOG_MODEL": "end", "BASE_URL": hub.url}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    Path("out").mkdir()
    Path("out/notes.txt").write_text("private")

    try:
        tiny.trained("sft", settings=PUSHING | {"report_to": "wandb", "hub_token": TOKEN, "save_strategy": "no"})
    finally:
        wandb.teardown()

    saved = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not hub.commits and any(b"SFTConfig" in content for content in saved)
    assert not [content for content in saved if TOKEN.encode() in content]
