"""Two "machines" on loopback, each with a launcher of its own and one process, and a real SLURM."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import chat_server
import psutil
import pytest
import slurm_cluster
import tiny
import torch
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from safetensors.torch import load_file
from slurm_cluster import wait_until
from tiny_runs import rows

from trl_tldr.cli import main
from trl_tldr.errors import UserError

TRAINED = ("sft", "reward", "ppo")
OPTIONS = ["--trainer.use_cpu=true", "--trainer.adam_epsilon=1e-3", "--trainer.max_steps=3", "--eval.pool_size=null"]
ONLY_TRAINING = ["tiny.yaml", *OPTIONS, f"--stages={','.join(TRAINED)}"]
INTERRUPTED = tiny.SCRIPTS / "interrupted_run.py"


def by_torchrun(rank, port):
    where = ["--master_addr", "127.0.0.1", "--master_port", port]
    return ["-m", "torch.distributed.run", "--nnodes", 2, "--nproc_per_node", 1, "--node_rank", rank, *where]


def by_shipped_config(rank, port):
    where = ["--main_process_ip", "127.0.0.1", "--main_process_port", port, "--machine_rank", rank]
    config = ["--config_file", tiny.LAUNCHERS / "machines.yaml", "--num_processes", 2]
    return ["-m", "accelerate.commands.launch", *config, *where]


def cpu_environment():
    return tiny.child_environment() | {"CUDA_VISIBLE_DEVICES": ""}


def kill(machine):
    with suppress(psutil.NoSuchProcess):
        for process in (machine, *psutil.Process(machine.pid).children(recursive=True)):
            process.kill()
    machine.wait()


@contextmanager
def two_machines(launcher, *arguments, folders=(".", ".")):
    port, machines = tiny.free_port(), []
    try:
        for rank, folder in enumerate(folders):
            command = [sys.executable, *map(str, [*launcher(rank, port), *arguments])]
            with open(f"machine-{rank}.log", "w") as log:
                machines.append(subprocess.Popen(command, cwd=folder, env=cpu_environment(), stdout=log, stderr=log))
        yield machines
    finally:
        for machine in machines:
            if machine.poll() is None:
                kill(machine)


def run_on_two_machines(*arguments, **settings):
    with two_machines(*arguments, **settings) as machines:
        statuses = [machine.wait(600) for machine in machines]
    logs = [Path(f"machine-{rank}.log").read_text() for rank in (0, 1)]
    assert statuses == [0, 0], "\n".join(log[-3000:] for log in logs)
    return logs[0]


def weights(folder):
    return {stage: load_file(Path(folder, stage, "model.safetensors")) for stage in TRAINED}


@pytest.fixture(scope="module")
def unbroken(original, tmp_path_factory):
    """The folder of a judged run on two machines, and how many calls it made, and then an evaluation on one."""
    folder = tmp_path_factory.mktemp("machines")
    judged = ["tiny.yaml", *OPTIONS, f"--stages={','.join(TRAINED)},eval", "--eval.judge=openai:m"]
    with pytest.MonkeyPatch.context() as patch, chat_server.serving() as server:
        patch.chdir(folder)
        patch.setenv("OPENAI_API_KEY", chat_server.KEY)
        patch.setenv("OPENAI_BASE_URL", server.url)
        shutil.copy(original / "tiny.yaml", "tiny.yaml")
        run_on_two_machines(by_shipped_config, "-m", "trl_tldr", "run", *judged)
        calls = len(server.requests)
        assert main(["eval", *judged]) == 0
        return folder / "run", calls, len(server.requests) - calls


@pytest.mark.slow
def test_two_machines_give_the_weights_of_one(unbroken, original, recipe):
    assert main(["run", *ONLY_TRAINING]) == 0

    alone = weights("run")
    torch.testing.assert_close(weights(unbroken[0]), alone, atol=2e-4, rtol=0)
    assert tiny.distance(alone["ppo"], alone["sft"]) > 2e-3


@pytest.mark.slow
def test_each_machine_saves_its_own_calls_and_one_machine_reuses_them(unbroken):
    run, calls, further_calls = unbroken

    saved = [len(rows(run / "eval" / name)) for name in ("calls.jsonl", "calls.rank-1.jsonl")]
    assert min(saved) > 0 and sum(saved) == calls and further_calls == 0


@pytest.mark.slow
def test_after_a_machine_is_killed_the_same_commands_end_with_the_unbroken_weights(unbroken, recipe, monkeypatch):
    monkeypatch.setenv("HOLD_AT", "2")
    Path("hold-ppo").touch()
    command = [INTERRUPTED, *ONLY_TRAINING, "--trainer.save_steps=1"]
    with two_machines(by_torchrun, *command) as (first, second):
        wait_until(lambda: Path("held-ppo").exists() or second.poll() is not None)
        kill(second)
        assert first.wait(120) != 0
    Path("hold-ppo").unlink()

    log = run_on_two_machines(by_torchrun, *command)

    assert "reward is finished already" in log and "Resuming from run/ppo/checkpoint-1" in log
    torch.testing.assert_close(weights("run"), weights(unbroken[0]), atol=0, rtol=0)


@pytest.fixture(scope="module")
def apart(original, tmp_path_factory):
    """A folder with each machine's working directory."""
    folder = tmp_path_factory.mktemp("apart")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copy(original / "tiny.yaml", "tiny.yaml")
        for name in ("first", "second", "busy"):
            Path(name).mkdir()
        for file in ("first/differs.jsonl", "second/differs.jsonl", "first/first-only.jsonl"):
            lines = (json.dumps({"prompt": f"{file} {number}?", "completion": "A"}) + "\n" for number in range(60))
            Path(file).write_text("".join(lines))
        run_on_two_machines(by_torchrun, tiny.SCRIPTS / "machines_apart.py", folders=("first", "second"))
    return folder


def outcomes(folder, case):
    return [json.loads((folder / machine / "outcomes.json").read_text())[case] for machine in ("first", "second")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("run", "do not share the folder 'run'"),
        ("sweep", "do not share the folder 'runs/sweep-tiny'"),
        ("trainer", "do not share the folder 'trainer'"),
        ("copies", "`save_on_each_node` would leave"),
        ("other settings", "`sft.learning_rate` is 2, but 1 in the first process"),
        ("other data", "`data.completions` is files with content"),
        ("missing data", "first-only.jsonl"),
        ("busy", "Another trl_tldr is running"),
        ("own checkpoint", "Cannot resume from 'own/checkpoint-1'"),
    ],
)
def test_a_mistake_on_one_machine_is_told_on_both(apart, case, words):
    for outcome in outcomes(apart, case):
        assert outcome["status"] == 2 and words in outcome["said"]


@pytest.mark.slow
def test_a_folder_that_is_not_shared_is_refused_in_seconds_and_leaves_nothing(apart):
    assert all(outcome["seconds"] < 30 for outcome in outcomes(apart, "run"))
    assert not [*apart.glob("*/run"), *apart.glob("*/runs"), *apart.glob("shared")]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["shared sweep", "no checkpoints", "shared trainer"])
def test_what_has_the_folders_that_it_needs_runs_on_both(apart, case):
    assert [outcome["status"] for outcome in outcomes(apart, case)] == [0, 0]


@pytest.mark.slow
@pytest.mark.skipif(not slurm_cluster.is_installed(), reason="It needs root, and SLURM with MUNGE.")
def test_under_slurm_a_job_that_is_preempted_and_then_out_of_time_ends_with_the_unbroken_weights(unbroken, recipe):
    assert main(["recipes", "copy", "slurm"]) == main(["recipes", "copy", "machines"]) == 0
    script, log = Path("slurm.sh"), Path("job.log")
    script.write_text(script.read_text().replace("#SBATCH --gpus-per-node=8\n", ""))
    for stage in ("reward", "ppo"):
        Path(f"hold-{stage}").touch()
    ports = tiny.free_port(), tiny.free_port()

    with slurm_cluster.running(Path("cluster").absolute(), ports, cpu_environment()) as slurm:

        def has_ended():
            return not slurm("squeue", "--noheader")

        def interrupt(stage, *command):
            wait_until(lambda: Path(f"held-{stage}").exists() or has_ended())
            warnings = log.read_text().count("Saving when this step ends")
            slurm(*command)
            wait_until(lambda: log.read_text().count("Saving when this step ends") > warnings, 90)
            Path(f"hold-{stage}").unlink()

        on_one_node = ["--nodes=1", "--ntasks-per-node=2", f"--output={log}"]
        arguments = ["--config_file", "machines.yaml", INTERRUPTED, *ONLY_TRAINING, "--trainer.save_strategy=no"]
        job = slurm("sbatch", "--parsable", *on_one_node, script, *arguments)
        interrupt("reward", "sbatch", "--partition=high", "--exclusive", "--wrap=true")
        interrupt("ppo", "scancel", "--batch", "--signal=USR1", job)
        wait_until(has_ended)
        state = slurm("scontrol", "show", "job", job)

    assert "JobState=COMPLETED" in state and "Restarts=2" in state, log.read_text()[-3000:]
    assert all(f"Resuming from run/{stage}/checkpoint-1" in log.read_text() for stage in ("reward", "ppo"))
    torch.testing.assert_close(weights("run"), weights(unbroken[0]), atol=0, rtol=0)


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize("launcher", [{}, {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "1"}], ids=len)
def test_tasks_of_srun_that_would_each_train_alone_are_refused(recipe, command, launcher, monkeypatch, capsys):
    for name, value in ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"} | launcher).items():
        monkeypatch.setenv(name, value)

    assert main([command, "tiny.yaml"]) == 2

    assert "each would train alone" in capsys.readouterr().err and [*Path().iterdir()] == [Path("tiny.yaml")]


def test_a_trainer_is_refused_in_such_a_task_but_not_in_the_batch_script_itself(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    tiny.trainer("sft")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")

    with pytest.raises(UserError, match="started 2 tasks"):
        tiny.trainer("sft")


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_on_several_machines_deepspeeds_configs_ask_for_no_hostfile(engine):
    words = ["--config_file", str(tiny.LAUNCHERS / f"{engine}.yaml"), "--num_machines", "2", "script.py"]

    args, *_ = _validate_launch_command(launch_command_parser().parse_args(words))

    assert (args.num_machines, args.deepspeed_multinode_launcher) == (2, "standard")


def test_the_slurm_script_is_listed_and_copied_like_a_launcher(capsys):
    assert main(["recipes"]) == main(["recipes", "copy", "slurm"]) == 0

    printed = capsys.readouterr().out
    assert "slurm             A SLURM job" in printed and "sbatch slurm.sh --config_file" in printed
    assert Path("slurm.sh").read_text() == (tiny.LAUNCHERS / "slurm.sh").read_text()
