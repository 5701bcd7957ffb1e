"""The host does not wait for the device inside a pass or a decoding step, and a step can be captured.

A fake CUDA tensor, or one on the meta device, has no values. Reading one fails, and so does mixing it with the host's.
"""

import random
from contextlib import contextmanager, nullcontext
from functools import partial

import flash_stand_in
import pytest
import tiny
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_tldr.models.compute import checks, flash
from trl_tldr.models.compute.forward import scores, token_logprobs
from trl_tldr.models.generation.graphs import GraphCapture, refusing_to_wait
from trl_tldr.models.generation.native import DecodeBackend, NativeSampler
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.generation.state import GenerationState
from trl_tldr.models.sequences import Sequences
from trl_tldr.trainers.learner import Learner

SEQUENCES = Sequences.of([[2, 3, 4], [2, 3, 4], [5, 6]], [[7], [8, 9], [7, 7, 7]])
MODELS = [("gpt_neox", {}), ("llama", {"num_key_value_heads": 1}), ("mistral", {"sliding_window": 3}), ("gpt2", {})]
without_a_gpu = pytest.mark.skipif(not tiny.ON_CPU, reason="The real device is tested instead.")


class FakeCuda(TorchFunctionMode):
    """Whatever touches CUDA is fake. The host's tensors stay real, since layouts are worked out from them."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        parts = tree_leaves((args, kwargs))
        is_fake = any(isinstance(part, FakeTensor) or getattr(part, "type", None) == "cuda" for part in parts)
        if is_fake and function.__name__ in ("__getitem__", "__setitem__", "__invert__", "copy_", "contiguous"):
            # A CPU build of PyTorch cannot enter these with a CUDA tensor, so their shapes come from the meta device.
            assert all(isinstance(part, FakeTensor) for part in parts if isinstance(part, torch.Tensor))
            result = function(*tree_map_only(FakeTensor, partial(self.like, "meta"), args))
            with self.fake:
                return tree_map_only(torch.Tensor, partial(self.like, "cuda:0"), result)
        with self.fake if is_fake else nullcontext():
            return function(*args, **kwargs or {})

    @staticmethod
    def like(device, tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    def moved(self, model):
        """After a real pass, for a model's probes and checks do read values."""
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                with self.fake:
                    tensors.update(tree_map_only(torch.Tensor, partial(self.like, "cuda:0"), dict(tensors)))
        return model


def capture_with(function, monkeypatch):
    monkeypatch.setattr(GraphCapture, "__call__", lambda _, step: function(step))


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(checks, "run_check", lambda *_: None)
    monkeypatch.setattr(flash, "_has_flash", lambda device: device.type == "cuda")
    monkeypatch.setattr("trl_tldr.models.compute.budget.free_bytes", lambda _: 2**30)
    return FakeCuda()


@without_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("architecture", "settings"), MODELS)
def test_a_scoring_pass_and_a_decoding_step_run_on_fake_cuda_tensors(architecture, settings, dtype, cuda, monkeypatch):
    policy, scorer = (make(architecture, **settings).to(dtype).eval() for make in (tiny.policy, tiny.scorer))
    token_logprobs(policy, SEQUENCES, SEQUENCES.mask()), scores(scorer, SEQUENCES)
    sampler, device = NativeSampler(cuda.moved(policy), 4), torch.device("cuda:0")
    capture_with(lambda step: step() or step, monkeypatch)
    cuda.moved(scorer)

    with cuda, torch.no_grad(), Operations() as operations:
        outputs = [token_logprobs(policy, SEQUENCES, SEQUENCES.mask()), scores(scorer, SEQUENCES)]
        backend = DecodeBackend(slots=True, flash=dtype == torch.bfloat16, graph=True)
        drafts = GenerationState(torch.rand(3, 5), 0.7, [tiny.EOS], device)
        with sampler.decoder(backend, SEQUENCES.prompts, drafts, 99) as decoder:
            decoder.admit()
            decoder.step(1)
            decoder.keep([False, True, True])
            decoder.step(2)
            outputs.append(decoder.logits)

        assert {output.device for output in outputs} == {device}
        assert any("varlen" in str(operation) for operation, *_ in operations.seen) == backend.flash
        with pytest.raises(RuntimeError):
            outputs[2].sum().item()
        with pytest.raises(RuntimeError, match="device"):
            outputs[1] + torch.ones(3)


class Operations(TorchDispatchMode):
    """Records as a CUDA graph does: a replay repeats the operations on the same tensors, and runs no other Python."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((operation, args, kwargs or {}, operation(*args, **kwargs or {})))
        return self.seen[-1][-1]

    def replay(self):
        for operation, args, kwargs, outputs in self.seen:
            for old, new in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                assert isinstance(old, torch.Tensor) and old.shape == new.shape, f"{operation} read a value"
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@without_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("architecture", "settings"), MODELS)
def test_a_recorded_step_when_replayed_gives_the_eager_tokens(architecture, settings, dtype, monkeypatch):
    generator, model, recordings = random.Random(0), tiny.policy(architecture, **settings).to(dtype), []
    prompts, noise = (
        generator.choices([tuple(tiny.tokens(generator, 1, 9)) for _ in range(6)], k=20),
        draw_noise(20, 9, [0]),
    )
    noise[draw_noise(20, 9, [1]) < 0.15] = 0.0

    def record(step):
        recordings.append(Operations())
        with recordings[-1]:
            step()
        return recordings[-1].replay

    with flash_stand_in.registered() as stand_in:
        sampler = NativeSampler(model, 6)
        eager, backend = sampler.sample(prompts, noise, 1.0, [tiny.EOS]), sampler.backend()
        sampler.backend, steps = lambda: backend._replace(graph=True), tiny.count_embedded_tokens(model)
        capture_with(record, monkeypatch)
        replayed = sampler.sample(prompts, noise, 1.0, [tiny.EOS])

    assert [response.tokens for response in replayed] == [response.tokens for response in eager]
    assert len(recordings) == 1 and len(steps) <= 6 + 1 and len({len(response.tokens) for response in eager}) > 3
    assert bool(stand_in.calls["decoding"]) == (dtype == torch.float16 and architecture != "mistral")


def test_under_autocast_a_weight_is_not_cast_again_for_each_sampled_token():
    model, casts = tiny.policy(), []
    weight = model.gpt_neox.layers[0].mlp.dense_h_to_4h.weight
    for length in (2, 2, 9):
        with torch.autocast(tiny.DEVICE.type, torch.bfloat16), Operations() as operations:
            tiny.sample(model, SEQUENCES.prompts, draw_noise(3, length, [0]), 1.0, [], 3)
        casts.append(sum("_to_copy" in str(name) and args[0] is weight for name, args, *_ in operations.seen))

    assert casts[1:] == [1, 1]


class Reads(TorchDispatchMode):
    """On a CPU, follows what was computed from a weight, as a GPU would hold it. Reading that would be a wait."""

    def __init__(self, weights):
        super().__init__()
        self.on_device = torch.utils.weak.WeakIdKeyDictionary(dict.fromkeys(weights))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        outputs = operation(*args, **kwargs or {})
        if any(isinstance(part, torch.Tensor) and part in self.on_device for part in tree_leaves(args)):
            assert operation.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "equal"), operation
            self.on_device.update(
                dict.fromkeys(part for part in tree_leaves(outputs) if isinstance(part, torch.Tensor))
            )
        return outputs


@contextmanager
def refusing_reads(trainer, monkeypatch):
    if not tiny.ON_CPU:
        with refusing_to_wait():
            yield
        return
    with Reads(trainer.model.parameters()) as reads, monkeypatch.context() as patch:

        def read(original, tensor):
            assert tensor not in reads.on_device, "a value was read"
            return original(tensor)

        for name in ("cpu", "tolist", "numpy"):
            patch.setattr(
                torch.Tensor, name, lambda tensor, name=name: read(getattr(torch._C.TensorBase, name), tensor)
            )
        yield


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("sft", {}),
        ("sft", {"loss_average": "sequence"}),
        ("reward", {"record_margins": True}),
        ("reward", {"odin": True, "disable_dropout": True}),
        ("dpo", {"length_regularization": 0.1}),
        ("dpo", {"precompute_ref_log_probs": True}),
        ("ppo", {"num_generations": 2, "num_ppo_epochs": 2}),
    ],
)
def test_no_trainer_reads_from_the_device_during_its_passes(stage, settings, monkeypatch):
    settings = settings | {"max_steps": 2, "max_tokens_per_pass": 30, "bf16": not tiny.ON_CPU}
    trainer, in_step, watched = tiny.trainer(stage, settings=settings), Learner.each_pass, []

    def watching(self, *args, **kwargs):
        is_first = trainer.state.global_step == 0  # it has the self-checks
        with nullcontext() if is_first else refusing_reads(trainer, monkeypatch):
            for part in in_step(self, *args, **kwargs):
                watched.extend([] if is_first else [part])
                yield part

    monkeypatch.setattr(Learner, "each_pass", watching)
    trainer.train()

    assert len(watched) > 1
    with pytest.raises((AssertionError, RuntimeError)), refusing_reads(trainer, monkeypatch):
        next(trainer.model.parameters()).sum().tolist()


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "ppo"])
def test_the_optimizer_is_fused(stage):
    assert tiny.trainer(stage).create_optimizer().defaults["fused"]
