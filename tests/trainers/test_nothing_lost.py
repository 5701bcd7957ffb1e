"""Interrupts, full disks and broken gradients."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from transformers import TrainerCallback

from trl_tldr.errors import RunStopped, UserError
from trl_tldr.trainers.checkpoints import newest_checkpoint

every_stage = pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "dpo"])
RUN = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
SAVED = RUN | {"save_strategy": "steps", "save_steps": 1}


class InStepTwo(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 1 and self.action:
            action, self.action = self.action, None
            action(model)


def sending(*numbers):
    return [InStepTwo(lambda _: [signal.raise_signal(number) for number in numbers])]


@pytest.fixture(autouse=True)
def usual_handlers():
    """A background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGINT, before[0])
    signal.signal(signal.SIGTERM, before[1])


@pytest.mark.long
@every_stage
def test_ctrl_c_saves_the_step_under_way_and_a_resume_gives_the_unbroken_run(stage):
    with pytest.raises(KeyboardInterrupt):
        tiny.trained(stage, settings=RUN, callbacks=sending(signal.SIGINT))
    resumed = tiny.trainer(stage, settings=RUN)

    resumed.train(resume_from_checkpoint=True)

    assert (
        newest_checkpoint("out").name == "checkpoint-2"
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    assert tiny.distance(tiny.weights(resumed.model), tiny.weights(tiny.trained(stage, settings=RUN).model)) == 0


def test_a_second_ctrl_c_does_not_wait():
    with pytest.raises(KeyboardInterrupt):
        tiny.trained("sft", settings=RUN, callbacks=sending(signal.SIGINT, signal.SIGINT))

    assert newest_checkpoint("out") is None


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_names_the_reward_that_is_waited_for_and_a_sigterm_after_it_does_not_wait(first, monkeypatch, capfd):
    def stuck(completions):
        signal.raise_signal(first)
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("It went on waiting.")

    monkeypatch.setattr("trl_tldr.trainers.interrupts.ECHO_SECONDS", 0, raising=False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    with pytest.raises(SystemExit):
        tiny.trained("ppo", settings=RUN, reward_model=stuck)

    assert "Waiting for the reward `stuck`" in capfd.readouterr().err


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_that_takes_long_is_named_while_it_is_waited_for(is_async, monkeypatch, caplog):
    def slow(completions):
        for _ in range(1000):
            if "Still waiting for the reward `slow" in caplog.text:
                return [0.0] * len(completions)
            time.sleep(0.01)
        pytest.fail("Nothing was said.")

    async def slow_coroutine(completions):
        return slow(completions)

    monkeypatch.setattr("trl_tldr.waiting.PATIENCE_SECONDS", 0.01)

    tiny.trained("ppo", settings={"max_steps": 1}, reward_model=slow_coroutine if is_async else slow)

    assert is_async or "test_nothing_lost.py, line" in caplog.text


def test_a_programs_own_sigterm_handler_runs_after_the_save_and_may_go_on(monkeypatch):
    seen = []
    monkeypatch.setattr("trl_tldr.trainers.interrupts.ECHO_SECONDS", 60)  # so the second SIGTERM is the first's echo
    signal.signal(signal.SIGTERM, lambda *_: seen.append(newest_checkpoint("out").name))

    trainer = tiny.trained("sft", settings=RUN, callbacks=sending(signal.SIGTERM, signal.SIGTERM))

    assert seen == ["checkpoint-2"] and trainer.state.global_step == 4


def test_under_slurm_the_sigterm_that_a_launcher_passes_on_late_does_not_cost_the_save(monkeypatch):
    seen = []
    monkeypatch.setattr("trl_tldr.trainers.interrupts.ECHO_SECONDS", 0)
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    signal.signal(signal.SIGTERM, lambda *_: seen.append(newest_checkpoint("out")))

    tiny.trained("sft", settings=RUN, callbacks=sending(signal.SIGTERM, signal.SIGTERM))

    assert seen == [Path("out/checkpoint-2")]


def test_training_runs_in_a_thread_where_signals_cannot_be_caught():
    trainer = tiny.trainer("sft", settings=RUN)

    (thread := threading.Thread(target=trainer.train)).start()
    thread.join()

    assert trainer.state.global_step == 4


@pytest.mark.slow
def test_sigterm_to_one_of_two_processes_saves_both_and_ends_them():
    Path("job.py").write_text(
        "import os, signal, tiny, test_nothing_lost as t\n"
        "numbers = [signal.SIGTERM] * int(os.environ['RANK'])\n"
        "tiny.trained('ppo', settings=t.RUN, callbacks=t.sending(*numbers))\n"
    )
    Path("test_nothing_lost.py").write_text(Path(__file__).read_text())

    with pytest.raises(AssertionError, match="SIGTERM"):
        tiny.run_two_processes("job.py")

    assert newest_checkpoint("out").name == "checkpoint-2" and len([*Path("out").glob("*/rng_state_*")]) == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("file", ["optimizer.pt", "config.json", "tokenizer.json", "rng_state.pth"])
def test_a_full_disk_is_named_and_the_earlier_checkpoint_is_the_one_resumed(file):
    Path("out/checkpoint-2").mkdir(parents=True)
    Path("out/checkpoint-2", file).symlink_to("/dev/full")

    with pytest.raises(RunStopped, match="disk is full"):
        tiny.trained("sft", settings=SAVED)

    assert newest_checkpoint("out").name == "checkpoint-1"


@every_stage
@pytest.mark.parametrize("settings", [SAVED, RUN | {"max_steps": 2}])
def test_weights_that_an_infinite_gradient_broke_are_never_saved(stage, settings):
    def poison(model):
        next(weight for weight in model.parameters() if weight.grad is not None).grad.fill_(torch.inf)

    with pytest.raises(FloatingPointError, match="After step 2"):
        tiny.trained(
            stage, settings=settings | ({"num_ppo_epochs": 1} if stage == "ppo" else {}), callbacks=[InStepTwo(poison)]
        )

    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-1"] * (settings is SAVED)


def test_a_worker_that_a_reward_function_forks_still_dies_of_sigterm():
    def forking(completions):
        (worker := multiprocessing.get_context("fork").Process(target=sleep_after, args=(ready,))).start()
        ready.wait()
        worker.terminate()
        worker.join()
        endings.append(worker.exitcode)
        return [0.0] * len(completions)

    def sleep_after(event):
        event.set()
        time.sleep(5)

    endings, ready = [], multiprocessing.get_context("fork").Event()

    tiny.trained("ppo", settings={"max_steps": 1}, reward_model=forking)

    assert endings == [-signal.SIGTERM]


def test_ctrl_c_in_the_evaluation_after_the_last_step_saves_that_step():
    class WhileEvaluating(TrainerCallback):
        def on_prediction_step(self, *_, **__):
            signal.raise_signal(signal.SIGINT)

    settings = RUN | {"eval_strategy": "steps", "eval_steps": 4}

    with pytest.raises(KeyboardInterrupt):
        tiny.trained("sft", settings=settings, eval_dataset=tiny.completions(2), callbacks=[WhileEvaluating()])

    assert newest_checkpoint("out").name == "checkpoint-4"


@pytest.mark.parametrize("value", [True, "true", "out/checkpoint-2"])
def test_the_configs_resume_from_checkpoint_is_honoured(value):
    tiny.trained("sft", settings=SAVED | {"max_steps": 2, "resume_from_checkpoint": True})
    seen = tiny.Gradients()

    tiny.trained("sft", settings=SAVED | {"resume_from_checkpoint": value}, callbacks=[seen])

    assert len(seen.steps) == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("stage", "file"),
    [
        ("sft", "scheduler.pt"),
        ("dpo", "model.safetensors"),
        ("reward", "optimizer.pt"),
        ("ppo", "critic/model.safetensors"),
    ],
)
@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])], ids=["gone", "cut"]
)
def test_a_damaged_checkpoint_is_passed_over_for_the_last_whole_one(stage, file, damage, caplog):
    unbroken = tiny.trained(stage, settings=SAVED | {"max_steps": 2})
    damage(Path("out/checkpoint-2", file))
    resumed = tiny.trainer(stage, settings=SAVED | {"max_steps": 2})

    resumed.train(resume_from_checkpoint=True)

    assert f"checkpoint-2: its {file} is missing or damaged" in caplog.text
    assert tiny.distance(tiny.weights(resumed.model), tiny.weights(unbroken.model)) == 0


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo"])
def test_a_row_longer_than_the_models_positions_is_refused_before_training(stage):
    model = (tiny.scorer if stage == "reward" else tiny.policy)("gpt2", n_positions=12)
    rows = [{"prompt": "w4", "chosen": " w5" * size, "rejected": " w6"} for size in (1, 1, 20)]
    rows = [{"prompt": "w4", "completion": row["chosen"]} for row in rows] if stage == "sft" else rows

    with pytest.raises(UserError, match="has only 12 positions"):
        tiny.trainer(stage, model, Dataset.from_list(rows), settings={"max_length": None})


@pytest.mark.long
def test_a_kill_that_follows_sigterm_in_mid_rollout_leaves_the_last_checkpoint_whole():
    """As a launcher does when its grace time is over. The only checkpoint must not have made room for the next."""
    settings, calls = SAVED | {"save_total_limit": 1}, []

    def reward(completions, is_killed=False):
        calls.append(None)
        if is_killed and len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit
        return [len(text) for text in completions]

    with pytest.raises(SystemExit):
        tiny.trained("ppo", settings=settings, reward_model=lambda completions: reward(completions, True))
    assert newest_checkpoint("out").name == "checkpoint-2"
    resumed = tiny.trainer("ppo", settings=settings, reward_model=lambda completions: reward(completions))

    resumed.train(resume_from_checkpoint=True)

    unbroken = tiny.trained("ppo", settings=RUN, reward_model=lambda completions: reward(completions))
    assert tiny.distance(tiny.weights(resumed.model), tiny.weights(unbroken.model)) == 0


def test_resuming_says_what_is_wrong_with_a_checkpoint(caplog):
    tiny.trained("reward", settings=SAVED | {"max_steps": 2, "save_only_model": True})
    assert "earlier run" not in caplog.text
    Path("out/checkpoint-2/trainer_state.json").write_text('{"glob')

    with pytest.raises(UserError, match="cut short"):
        tiny.trainer("reward", settings=RUN).train("out/checkpoint-2")
    tiny.trainer("reward", settings=RUN | {"record_margins": True}).train("out/checkpoint-1")
    tiny.trained("reward", settings=SAVED)

    assert all(
        words in caplog.text for words in ("no optimizer state", "holds no margins", "an earlier run left is now in")
    )


@pytest.mark.parametrize("name", ["scheduler.pt", "optimizer.pt", "model.safetensors"])
def test_a_checkpoint_without_its_checksums_is_still_checked(name):
    folder = Path(tiny.trained("sft", settings=SAVED).args.output_dir)
    (folder / "checkpoint-4/checksums.json").unlink()
    assert newest_checkpoint(folder).name == "checkpoint-4"

    file = folder / "checkpoint-4" / name
    file.unlink() if name == "scheduler.pt" else file.write_bytes(file.read_bytes()[:-200])

    assert newest_checkpoint(folder).name == "checkpoint-3"


@pytest.mark.parametrize(
    ("stage", "file"),
    [("sft", "model.safetensors"), ("reward", "optimizer.pt"), ("ppo", "critic/model.safetensors")],
)
def test_a_checkpoint_with_zeroed_bytes_gives_way_to_the_one_before(stage, file, caplog):
    unbroken = tiny.trained(stage, settings=SAVED | {"max_steps": 2})
    content = Path("out/checkpoint-2", file).read_bytes()
    middle, size = len(content) // 2, len(content) // 4
    Path("out/checkpoint-2", file).write_bytes(content[:middle] + bytes(size) + content[middle + size :])
    shutil.copytree("out/checkpoint-2", "renamed")
    resumed = tiny.trainer(stage, settings=SAVED | {"max_steps": 2})

    with pytest.raises(UserError, match=f"its {file} is missing or damaged"):
        resumed.train(resume_from_checkpoint="renamed")
    resumed.train(resume_from_checkpoint=True)

    assert f"checkpoint-2: its {file} is missing or damaged" in caplog.text
    assert tiny.distance(tiny.weights(resumed.model), tiny.weights(unbroken.model)) == 0


@pytest.mark.parametrize("only_model", [False, True])
def test_a_checkpoint_is_on_the_disk_before_the_one_before_is_deleted(only_model, monkeypatch):
    synced = set()

    def note(descriptor):
        if Path("out/checkpoint-1").is_dir():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)

    tiny.trained("sft", settings=SAVED | {"max_steps": 2, "save_total_limit": 1, "save_only_model": only_model})

    files = [path for path in Path("out/checkpoint-2").iterdir() if path.name not in ("README.md", "training_args.bin")]
    assert not Path("out/checkpoint-1").exists()
    assert [path for path in (*files, Path("out/checkpoint-2"), Path("out")) if path.stat().st_ino not in synced] == []


def test_a_run_that_saves_no_checkpoints_leaves_none_of_an_earlier_run_to_resume_from():
    tiny.trained("sft", settings=SAVED | {"max_steps": 2})

    tiny.trained("sft", tiny.policy(seed=7), settings=RUN | {"max_steps": 1, "save_strategy": "no"})

    assert newest_checkpoint("out") is None and newest_checkpoint("out/earlier-run-1").name == "checkpoint-2"


NATIVE_HANG = """
import ctypes, multiprocessing, time, tiny

def deadlocked(completions):
    for _ in range(2):  # their signals must not count as the trainer's
        (worker := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
        time.sleep(0.3)
        worker.terminate()
        worker.join()
    time.sleep(3)
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    print("hanging", flush=True)
    libc.pthread_mutex_lock(mutex)

tiny.trained("ppo", reward_model=deadlocked)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="locks one of glibc's mutexes twice")
def test_a_second_sigterm_ends_a_process_that_hangs_in_native_code():
    paths = os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), str(Path(tiny.__file__).parent)])
    command, environment = [sys.executable, "-c", NATIVE_HANG], os.environ | {"PYTHONPATH": paths}

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert any("hanging" in line for line in process.stdout)
            for _ in range(2):
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
