"""SmolLM2-135M-Instruct behind llama.cpp's server, beside the same model in transformers."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from tiny_runs import rows
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on the PATH"),
]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_ID = "My cat sings all night, and I have not slept for a week. What can I do?"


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


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    write_gguf(file := tmp_path_factory.mktemp("gguf") / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "-m",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        1,
        "-np",
        2,
        "-c",
        4096,
        "--jinja",
        "--api-key",
        "sk-on-loopback",
    ]
    with (
        subprocess.Popen(["llama-server", *map(str, options)], stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPENAI_API_KEY", "sk-on-loopback")
        try:
            for _ in range(120):
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.5)
            yield ["--judge", "openai:smol", "--base-url", f"http://127.0.0.1:{port}/v1"]
        finally:
            server.kill()


def test_the_served_judge_says_what_the_local_one_does(served, monkeypatch):
    write_rows(Path("pairs.jsonl"), [{"prompt": PROMPT_ID, "a": "My cat is loud.", "b": "I have a dog."}])
    options = ["--mode", "few-shot", "--max-tokens", "40"]

    assert main(["judge", "pairs.jsonl", *served, *options, "--output", "served.jsonl"]) == 0
    assert (
        main(
            [
                "judge",
                "pairs.jsonl",
                "--judge",
                f"hf:{MODEL}",
                "--decide-by",
                "text",
                *options,
                "--output",
                "local.jsonl",
            ]
        )
        == 0
    )

    [over_http], [local] = rows("served.jsonl"), rows("local.jsonl")
    assert over_http["replies"] == local["replies"] and over_http["orders"] == local["orders"]
    assert all(over_http["orders"].values())
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a-wrong-key")
    assert main(["judge", "pairs.jsonl", *served, "--output", "refused.jsonl"]) == 2


def test_the_servers_token_probabilities_are_the_local_models(served, printed_json):
    write_rows(
        Path("texts.jsonl"), [{"post": PROMPT_ID, "summary": "Loud cat, no sleep.", "own": "The cat sings at night."}]
    )

    over_http = printed_json("audit", "self-preference", "texts.jsonl", *served, "--output", "served")
    local = printed_json("audit", "self-preference", "texts.jsonl", "--judge", f"hf:{MODEL}", "--output", "local")

    assert over_http["individual_recognition"]["score"] == pytest.approx(
        local["individual_recognition"]["score"], abs=0.02
    )
