"""Tiny random models, a toy tokenizer and toy data."""

import os
import random
import socket
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._pytree import tree_map_only
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

import trl_tldr
from trl_tldr.models.compute import checks
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Response
from trl_tldr.trainers.config import ENGINE_VARIABLES
from trl_tldr.trainers.speed import PREFIXES

EOS, PAD, VOCABULARY = 0, 1, 24
WORDS = [f"w{number}" for number in range(2, VOCABULARY)]
ARCHITECTURES = ["gpt_neox", "llama", "gpt2"]
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
ON_CPU = DEVICE.type == "cpu"
QUIET = {"output_dir": "out", "report_to": "none", "use_cpu": ON_CPU, "bf16": False, "save_strategy": "no"}
QUIET |= {"disable_tqdm": True, "logging_steps": 1}
ONLINE = {}  # further arguments of every online trainer
TWO_PROCESSES = ["-m", "torch.distributed.run", "--nproc_per_node", "2", "--local_addr", "127.0.0.1"]
TWO_PROCESSES += ["--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0"]

assert_close = partial(torch.testing.assert_close, check_device=False)


def tokenizer(pad="<pad>"):
    vocabulary = {token: number for number, token in enumerate(["<eos>", "<pad>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="w2"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    toy = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token=pad, padding_side="left")
    toy.chat_template = (
        "{% for m in messages %}{{ 'w2 ' if m.role == 'user' else 'w3 ' }}{{ m.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}w3 {% endif %}"
    )
    return toy


def config(architecture="gpt_neox", **overrides):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"eos_token_id": EOS, "bos_token_id": None, "pad_token_id": PAD, "initializer_range": 0.3}
    if architecture == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2}
    return AutoConfig.for_model(architecture, **sizes | overrides)


def on_device(model):
    """On a GPU, it also takes inputs that a test has made on the host."""
    if not ON_CPU:
        model.to(DEVICE).register_forward_pre_hook(_to_own_device, with_kwargs=True)
    return model


def _to_own_device(model, *inputs):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(model.device), inputs)


def policy(architecture="gpt_neox", seed=0, **overrides):
    torch.manual_seed(seed)
    return on_device(AutoModelForCausalLM.from_config(config(architecture, **overrides)))


def scorer(architecture="gpt_neox", seed=1, **overrides):
    torch.manual_seed(seed)
    return on_device(
        AutoModelForSequenceClassification.from_config(config(architecture, **{"num_labels": 1} | overrides))
    )


def adapted(model, seed=2, **settings):
    """Under an adapter that changes its outputs."""
    torch.manual_seed(seed)
    task = "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM"
    return get_peft_model(
        model, LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", task_type=task, **settings)
    )


def tokens(generator, shortest, longest):
    return [generator.randrange(2, VOCABULARY) for _ in range(generator.randint(shortest, longest))]


def text(generator, shortest, longest):
    return "".join(f" w{token}" for token in tokens(generator, shortest, longest))


def prompts(count=8, seed=0):
    generator = random.Random(seed)
    return Dataset.from_dict({"input_ids": [tokens(generator, 3, 9) for _ in range(count)]})


def completions(count=8, seed=0):
    generator = random.Random(seed)
    return Dataset.from_list(
        [{"prompt": text(generator, 3, 9), "completion": text(generator, 1, 6)} for _ in range(count)]
    )


def pairs(posts=4, per_post=2, seed=0):
    generator = random.Random(seed)
    rows = [
        {"prompt": prompt, "chosen": text(generator, 1, 6), "rejected": text(generator, 1, 6)}
        for prompt in [text(generator, 12, 20) for _ in range(posts)]
        for _ in range(per_post)
    ]
    generator.shuffle(rows)
    return Dataset.from_list(rows)


def feedback(count=8, seed=0):
    generator = random.Random(seed)
    rows = [{"prompt": text(generator, 12, 20), "completion": text(generator, 1, 6)} for _ in range(count)]
    return Dataset.from_list([row | {"label": number % 2 == 0} for number, row in enumerate(rows)])


def trainer(stage, model=None, dataset=None, package=None, settings=None, paper=False, **arguments):
    """A trainer of `trl_tldr`, or of `package`, on toy models and data."""
    package, name = package or trl_tldr, {"reward": "Reward"}.get(stage, stage.upper())
    config_class = getattr(package, f"{name}Config")
    settings = (
        QUIET | ({"num_sample_generations": 0, "response_length": 6} if stage == "ppo" else {}) | (settings or {})
    )
    if model is None:
        model = scorer() if stage == "reward" else policy()
    if dataset is None:
        dataset = {"sft": completions, "ppo": prompts, "kto": feedback}.get(stage, pairs)()
    defaults = {"processing_class": tokenizer()}
    if stage in ("dpo", "kto") and "peft_config" not in arguments:
        defaults["ref_model"] = policy(seed=5)
    if stage == "ppo":
        defaults |= {"ref_model": None, "reward_model": scorer(), "value_model": None} | ONLINE
    args = config_class.paper(**settings) if paper else config_class(**settings)
    return getattr(package, f"{name}Trainer")(model=model, args=args, train_dataset=dataset, **defaults | arguments)


def trained(*args, **kwargs):
    result = trainer(*args, **kwargs)
    result.train()
    return result


def weights(model):
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


def distance(first, second):
    return max((first[name] - second[name]).abs().max().item() for name in first)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def untimed(line):
    """A line of the log, without what differs between two equal runs."""
    return {name: value for name, value in line.items() if not name.startswith((*PREFIXES, "eps"))}


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(
            {name: p.grad.to("cpu", copy=True) for name, p in model.named_parameters() if p.grad is not None}
        )


class Rollouts(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_rollout(self, args, state, control, rollout, tokenizer):
        self.seen.append(rollout)


class Scripted:
    """As a trainer's `sampler`, gives the responses that a function of the prompts chooses."""

    def __init__(self, answer):
        self.answer = answer

    def __call__(self, policy):
        return self

    def sample(self, prompts, *_):
        return [Response(tuple(row), ()) for row in self.answer(prompts)]

    def weights_changed(self):
        pass


def sample(model, prompts, noise, temperature, stop_tokens, batch_size, **limits):
    responses = NativeSampler(model, batch_size, **limits).sample(prompts, noise, temperature, stop_tokens)
    return [response.tokens for response in responses]


def real_pass(ids):
    """The batch's size, unless it is a one-token probe or a self-check, which a model gets before its first pass."""
    is_checking = any(frame.f_code is checks.run_check.__code__ for frame, _ in traceback.walk_stack(None))
    return [] if is_checking or (not ids.is_meta and ids.tolist() == [[0]]) else [ids.numel()]


def count_embedded_tokens(model):
    """A list that grows by the size of every batch that enters the model."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.extend(real_pass(inputs[0])))
    return sizes


def child_environment(first_on_path=None, threads=1, devices=1):
    folders = [first_on_path, Path(__file__).parent, os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(f) for f in folders if f)}
    environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < devices else {})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_python(*arguments, **settings):
    environment = child_environment(**settings)
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def run_two_processes(*arguments):
    return run_python(*TWO_PROCESSES, *arguments, devices=2)


def launch(engine, *arguments):
    """Two processes under a shipped launcher config, on a free port."""
    launcher = ["--config_file", LAUNCHERS / f"{engine}.yaml", "--num_processes", 2, "--main_process_port", free_port()]
    return run_python("-m", "accelerate.commands.launch", *launcher, *arguments, devices=2)


def let_engines_start_on_cpu():
    """accelerate starts FSDP, and transformers allows bf16, only on a GPU."""
    if torch.cuda.is_available():
        return
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    start = AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = start_with_fsdp


def engine_settings():
    """For a script that may run under an engine's launcher. With `use_cpu`, accelerate would start none."""
    is_asked = any(os.environ.get(name) == "true" for name in ENGINE_VARIABLES)
    return {"use_cpu": False} if is_asked else {}


SCRIPTS = Path(__file__).parent / "scripts"
LAUNCHERS = Path(__file__).parents[1] / "recipes/launchers"
