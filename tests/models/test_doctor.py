import socket
from types import SimpleNamespace

import flash_stand_in
import pytest
import tiny
import torch

from trl_tldr.cli import main
from trl_tldr.models import doctor
from trl_tldr.models.compute import head
from trl_tldr.models.compute.flash import ARGUMENTS
from trl_tldr.models.compute.forward import token_logprobs
from trl_tldr.models.generation import cache
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.sequences import Sequences


@pytest.fixture
def statuses(printed_json, monkeypatch):
    monkeypatch.setattr(doctor, "SECONDS_PER_TIMING", 0)
    monkeypatch.setattr(doctor, "_why_no_compiler", lambda *_: "it takes too long for this test")

    def run(*arguments, status=0):
        report = printed_json("doctor", *arguments, status=status)
        assert report["ok"] == (status == 0) and report["versions"]["torch"].startswith(torch.__version__[:4])
        for check in report["checks"]:
            assert (check["speedup"] is not None) == (check["error"] is None) == (check["status"] == "ok")
        return {check["name"]: check["status"] for check in report["checks"]}

    return run


def test_without_a_model_it_needs_no_network(statuses, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("The network was asked."))

    found = statuses()

    assert found["attention by blocks"] == found["decoding in slots"] == found["LM head by blocks"] == "ok"
    assert found["CUDA graph"] == ("unavailable" if tiny.ON_CPU else "ok")


@pytest.mark.skipif(not tiny.ON_CPU or "window_size" not in ARGUMENTS, reason="The stand-ins are for a CPU.")
@pytest.mark.parametrize(("fault", "expected"), [(None, ("ok", "ok")), ("top left", ("failed", "unavailable"))])
def test_it_tells_a_right_flash_kernel_from_a_wrong_one(fault, expected, statuses, monkeypatch):
    monkeypatch.setattr(doctor, "has_native_bf16", lambda: True)
    tiny.policy("llama", num_key_value_heads=1).save_pretrained("model")

    with flash_stand_in.registered(fault):
        found = statuses("model", status=int(fault is not None))

    assert (found["flash attention"], found["decoding by flash attention"]) == expected
    assert found["attention by blocks"] == "ok"


@pytest.mark.parametrize("architecture", ["bloom", "mamba"])
def test_a_model_that_cannot_be_packed_is_no_failure(architecture, statuses):
    tiny.policy(architecture).save_pretrained("model")

    assert statuses("model")["attention by blocks"] == "unavailable"


def test_a_missing_model_is_the_users_mistake(tmp_path, capsys):
    assert main(["doctor", str(tmp_path)]) == 2
    assert "Cannot load" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_prints_every_path_and_the_versions():
    printed = tiny.run_python("-m", "trl_tldr", "doctor", threads=None).stdout

    assert "transformers " in printed and "times as fast as plain layers" in printed and "failed" not in printed


def test_a_wrong_decoder_gets_one_warning_and_the_padded_one_runs(monkeypatch, caplog):
    prompts, noise = [(2, 3, 4), (2, 3, 4), (5, 6)], draw_noise(3, 6, [0])
    expected = tiny.sample(tiny.policy(), prompts, noise, 1.0, [], 3)
    monkeypatch.setattr(cache.Store, "write", lambda *_: None)
    model = tiny.policy()

    assert [tiny.sample(model, prompts, noise, 1.0, [], 3) for _ in range(2)] == [expected] * 2
    assert caplog.text.count("'decoding in slots' failed its check") == 1


def test_a_head_with_wrong_gradients_gets_one_warning_and_the_plain_one_runs(monkeypatch, caplog):
    def gradient():
        model, sequences = tiny.policy(), Sequences.of([[2, 3]], [[4, 5]])
        token_logprobs(model, sequences, sequences.mask()).sum().backward()
        return model.gpt_neox.final_layer_norm.weight.grad

    expected, block = gradient(), head._block
    monkeypatch.setattr(head, "_block", lambda *inputs: (block(*inputs)[0], 1.05 * block(*inputs)[1]))

    tiny.assert_close(gradient(), expected, atol=1e-5, rtol=1e-4)
    assert caplog.text.count("'LM head by blocks' failed its check") == 1


def test_checks_leave_the_random_numbers_and_the_gradients_alone():
    model = tiny.policy().train()
    before = torch.get_rng_state()

    tiny.sample(model, [(2, 3)], draw_noise(1, 2, [0]), 1.0, [], 1)

    assert torch.equal(torch.get_rng_state(), before) and all(weight.grad is None for weight in model.parameters())
    assert model.training


def test_its_passes_are_sized_to_the_free_memory(statuses, monkeypatch):
    tiny.policy().save_pretrained("model")
    monkeypatch.setattr(doctor, "tokens_that_fit", lambda *_, **__: 200)
    sizes, lay_out = [], doctor.lay_out

    def measuring(*arguments):
        layout = lay_out(*arguments)
        sizes.append(layout.inputs["input_ids"].numel())
        return layout

    monkeypatch.setattr(doctor, "lay_out", measuring)

    assert statuses("model")["attention by blocks"] == "ok"
    assert 100 < max(sizes) <= 200


def test_a_check_that_runs_out_of_memory_is_a_row_of_the_report(statuses, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    tiny.policy().save_pretrained("model")
    monkeypatch.setattr(doctor, "stats_from_logits", too_large)

    found = statuses("model")

    assert (found["LM head by blocks"], found["decoding in slots"]) == ("not checked", "ok")


def test_it_still_reports_every_path_if_even_the_self_checks_run_out_of_memory(statuses, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    tiny.policy().save_pretrained("model")
    with_room = statuses("model")
    monkeypatch.setattr(doctor.routes, "_check_kernel", too_large)

    found = statuses("model")

    assert list(found) == list(with_room)
    assert found["attention by blocks"] == found["decoding in slots"] == "not checked"


def test_a_model_that_does_not_fit_the_device_is_refused(monkeypatch, capsys):
    tiny.policy().save_pretrained("model")
    monkeypatch.setattr(doctor, "PartialState", lambda: SimpleNamespace(device=torch.device("cuda")))
    monkeypatch.setattr(doctor, "free_bytes", lambda _: 1000)

    assert main(["doctor", "model"]) == 2
    assert "Name a smaller model" in capsys.readouterr().err
