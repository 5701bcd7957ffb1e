import random

import flash_stand_in
import pytest
import tiny
import torch
from tiny import assert_close
from torch._dynamo.testing import CompileCounterWithBackend

from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import token_logprobs
from trl_tldr.models.compute.layers import layer_options
from trl_tldr.models.sequences import Sequences


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def random_pass(seed):
    """From one entry to a dozen, with and without a shared prompt."""
    generator = random.Random(seed)
    prompts = generator.choices([tiny.tokens(generator, 2, 20) for _ in range(4)], k=1 + seed % 12)
    return Sequences.of(prompts, [tiny.tokens(generator, 1, 6) for _ in prompts])


def with_gradients(model, sequences):
    model.zero_grad()
    logprobs = token_logprobs(model, sequences, sequences.mask())
    logprobs.sum().backward()
    return logprobs.detach(), [weight.grad for weight in model.parameters() if weight.requires_grad]


@pytest.mark.parametrize(
    ("architecture", "half", "checkpointing", "lora"),
    [("gpt_neox", False, False, False), ("llama", True, True, False), ("mistral", False, True, True)],
)
@pytest.mark.slow
def test_twenty_passes_of_different_sizes_compile_at_most_three_graphs(architecture, half, checkpointing, lora, caplog):
    settings = {"num_hidden_layers": 4} | ({} if architecture == "gpt_neox" else {"num_key_value_heads": 1})
    model = tiny.policy(architecture, **settings | ({"sliding_window": 5} if architecture == "mistral" else {}))
    if checkpointing:
        model.gradient_checkpointing_enable()
    model, counter = (tiny.adapted(model) if lora else model).train(), CompileCounterWithBackend("aot_eager")

    with flash_stand_in.registered() as flash:
        for sequences in map(random_pass, range(20)):
            with torch.autocast(tiny.DEVICE.type, torch.float16, enabled=half):
                expected = with_gradients(model, sequences)
                with layer_options([model], compiler=(counter, None)):
                    assert_close(
                        with_gradients(model, sequences),
                        expected,
                        atol=0.1 if half else 2e-4,
                        rtol=1e-2 if half else 1e-4,
                    )

    assert 1 <= counter.frame_count <= 3 and "failed its check" not in caplog.text
    assert bool(flash.calls["backward"]) == (half and tiny.ON_CPU)


@pytest.mark.long
@pytest.mark.parametrize(
    "stage", ["sft", *(pytest.param(stage, marks=pytest.mark.slow) for stage in ("reward", "dpo", "ppo"))]
)
def test_torch_compile_keeps_the_packed_pass_and_its_gradients(stage, caplog):
    def gradients(**settings):
        recorder = tiny.Gradients()
        tiny.trained(stage, settings={"max_steps": 1} | settings, callbacks=[recorder])
        return recorder.steps[0]

    torch._dynamo.utils.counters.clear()

    assert_close(gradients(torch_compile_backend="aot_eager", tf32=False), gradients(), atol=1e-5, rtol=1e-4)
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 4
    assert "padded pass" not in caplog.text and "failed its check" not in caplog.text


@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_a_faulty_compiler_gets_one_warning_and_the_layers_run_as_they_are(fault, caplog):
    def faulty(graph, _):
        if fault == "raises":
            raise RuntimeError("no C++ compiler")
        return lambda *inputs: [1.1 * output for output in graph(*inputs)]

    model, sequences = tiny.policy(num_hidden_layers=3).train(), random_pass(5)
    expected = with_gradients(model, sequences)

    with layer_options([model], compiler=(faulty, None)):
        for _ in range(2):
            assert_close(with_gradients(model, sequences), expected)

    assert caplog.text.count("'compiled layers' failed its check") == 1


def test_a_later_graph_that_does_not_compile_does_not_end_training(caplog):
    def only_once(graph, _):
        graphs.append(graph)
        return graph if len(graphs) == 1 else 1 / 0

    model, graphs = tiny.policy(num_hidden_layers=3).train(), []
    model.gradient_checkpointing_enable()

    model.gpt_neox.layers[1].mlp.dense_h_to_4h.requires_grad_(False)  # so this layer needs a graph of its own

    for sequences in map(random_pass, range(2)):
        expected = with_gradients(model, sequences)
        with layer_options([model], compiler=(only_once, None)):
            assert_close(with_gradients(model, sequences), expected)

    assert len(graphs) == 2 and caplog.text.count("'compiled layers' failed its check") == 1


def test_a_mode_that_captures_graphs_is_refused_by_ppo():
    with pytest.raises(UserError, match="captures CUDA graphs"):
        tiny.trainer("ppo", settings={"torch_compile_mode": "reduce-overhead", "tf32": False})


def test_a_model_that_its_user_has_compiled_is_still_right():
    model, sequences = tiny.policy("llama"), random_pass(7)

    assert_close(with_gradients(torch.compile(model, backend="eager"), sequences), with_gradients(model, sequences))
