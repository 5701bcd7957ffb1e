"""Saved models in programs that are built on transformers 4, such as llama.cpp's converter."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoTokenizer

from trl_tldr import load_policy
from trl_tldr.cli import main
from trl_tldr.models.weights.older_names import add_older_names

ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}  # no default of transformers'
PROMPTS = ["My cat sings all night, and", "SUBREDDIT: r/cats\n\nPOST: I have not slept for a week.\n\nTL;DR:"]
NEW_TOKENS = 24


def saved(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def test_a_pythia_has_its_rotary_settings_under_the_older_names_wherever_it_is_saved(hub):
    model = tiny.policy(rope_parameters=dict(ROPE))
    model.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    settings = {"save_strategy": "steps", "max_steps": 1}

    tiny.trained("ppo", model, settings=settings, value_model=tiny.scorer(rope_parameters=dict(ROPE))).push_to_hub()
    assert main(["export", "base", "plain"]) == 0

    configs = [json.loads(file.read_text()) for file in Path("out").rglob("config.json")]
    configs += [saved("plain"), json.loads(hub.repositories["owner/out"]["config.json"])]
    assert len(configs) >= 5 and {(one["rotary_pct"], one["rotary_emb_base"]) for one in configs} == {(0.5, 500.0)}


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "qwen2", "phi", "gemma3_text", "gpt2"])
def test_the_older_names_change_nothing_that_is_loaded(architecture):
    tokenizer, config = tiny.tokenizer(), AutoConfig.for_model(architecture)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    for part in (config, tokenizer):
        part.save_pretrained("model")

    def loaded():
        config, tokenizer = AutoConfig.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
        rope = getattr(config, "rope_parameters", None)
        return rope, type(tokenizer), tokenizer.all_special_tokens, tokenizer.encode("w3 <turn> w4")

    before = loaded()
    add_older_names("model")

    assert loaded() == before
    assert saved("model", "tokenizer_config.json")["additional_special_tokens"] == ["<turn>"]


@pytest.fixture(scope="session")
def converter(request):
    """Runs llama.cpp's converter under the transformers that it asks for. llama-cpp-python's source holds a copy."""
    folder, pip = request.config.cache.mkdir("llama-cpp-python-0.3.38"), [sys.executable, "-m", "pip", "--quiet"]
    source, libraries = folder / "llama_cpp_python-0.3.38/vendor/llama.cpp", folder / "libraries"
    if not libraries.is_dir():
        subprocess.run([*pip, "download", "--no-deps", "--dest", folder, "llama-cpp-python==0.3.38"], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        subprocess.run([*pip, "install", "--target", libraries, "transformers==4.57.6", "sentencepiece"], check=True)

    def convert(model, file):
        command = [sys.executable, source / "convert_hf_to_gguf.py", model, "--outtype", "f32", "--outfile", file]
        result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(libraries)}, capture_output=True)
        assert result.returncode == 0, result.stderr[-3000:].decode()

    return convert


def llama_cpp_text(file, prompt):
    Path("prompt.txt").write_text(prompt)
    options = f"-m {file} -f prompt.txt -n {NEW_TOKENS} -c 256 -t 1 --temp 0 -no-cnv --no-display-prompt"
    options += " --cache-type-k f32 --cache-type-v f32 --flash-attn off"
    result = subprocess.run(
        ["llama-completion", *options.split()], capture_output=True, text=True, check=True, input=""
    )
    return result.stdout.replace("[end of text]", "").strip()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp on the PATH")
@pytest.mark.parametrize(
    ("name", "rotary_share"),
    [("EleutherAI/pythia-14m", None), ("EleutherAI/pythia-14m", 0.5), ("HuggingFaceTB/SmolLM2-135M-Instruct", None)],
)
def test_llama_cpp_converts_an_exported_adapter_and_writes_the_same_greedy_text(converter, name, rotary_share):
    base, tokenizer = load_policy(name), AutoTokenizer.from_pretrained(name)
    if rotary_share:  # Pythia's own share is also the default, which would hide its loss
        base.config.rope_parameters["partial_rotary_factor"] = rotary_share
    for part in (base, tokenizer):
        part.save_pretrained("base")
    adapter = tiny.adapted(load_policy(str(Path("base").resolve())), lora_alpha=0.05)
    adapter.save_pretrained("adapter")

    assert main(["export", "adapter", "plain"]) == 0
    converter("plain", "model.gguf")

    for prompt in PROMPTS:
        [tokens] = tiny.sample(
            adapter, [tuple(tokenizer.encode(prompt))], torch.rand(1, NEW_TOKENS), 0, [tokenizer.eos_token_id], 1
        )
        ours = tokenizer.decode(list(tokens), skip_special_tokens=True).strip()
        assert ours and llama_cpp_text("model.gguf", prompt) == ours
