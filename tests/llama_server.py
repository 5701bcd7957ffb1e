"""SmolLM2-135M-Instruct behind llama.cpp's server, on loopback."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "sk-on-loopback"


def write_gguf(path):
    gguf = pytest.importorskip("gguf")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    for name, value in {
        "context_length": 2048,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": float(config.rope_parameters["rope_theta"]),
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [3 if token in tokenizer.get_added_vocab() else 1 for token in tokens],
        "token_merges": [
            " ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        ],
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if (
            "q_proj" in name or "k_proj" in name
        ):  # llama.cpp rotates neighbours, and transformers the two halves of a head
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


class LlamaServer:
    def __init__(self, file):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.file, self.port = file, free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        options = f"--host 127.0.0.1 --port {self.port} -t 1 -np 2 -c 4096 --jinja --api-key {KEY}"
        self.process = subprocess.Popen(["llama-server", "-m", self.file, *options.split()], stderr=subprocess.DEVNULL)
        for _ in range(120):
            with suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{self.port}/health").close()
                break
            time.sleep(0.5)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def serving(folder):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the PATH")
    write_gguf(file := folder / "model.gguf")
    server = LlamaServer(file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        server.start()
        try:
            yield server
        finally:
            server.kill()
