"""SmolLM2-135M-Instruct behind Ollama, which cuts a prompt that is too long and says nothing."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from llama_server import write_gguf
from test_real_server import POST

from trl_tldr.evaluation.judges import JudgeSettings, Ledger
from trl_tldr.llm.language_model import Request
from trl_tldr.llm.loading import make_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on the PATH")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    write_gguf(folder / "model.gguf")
    Path(folder, "Modelfile").write_text("FROM ./model.gguf\nPARAMETER num_ctx 512\nPARAMETER num_thread 1\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    options = {"cwd": folder, "env": os.environ | {"HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}}
    with subprocess.Popen(["ollama", "serve"], stderr=subprocess.DEVNULL, **options) as server:
        try:
            for _ in range(60):
                if subprocess.run(["ollama", "create", "smol"], capture_output=True, **options).returncode == 0:
                    break
                time.sleep(0.5)
            yield make_model("openai:smol", JudgeSettings(base_url=f"http://{host}/v1", max_tokens=4))
        finally:
            server.terminate()


# With the template, 25 posts have 509 tokens.
@pytest.mark.parametrize(("posts", "is_cut"), [(2, False), (25, False), (26, True), (100, True)])
def test_a_prompt_that_ollama_cuts_is_found(model, posts, is_cut):
    answer = model.ask(Ledger(), Request((" ".join([POST] * posts),), 4))

    assert ("too long for the server" in (answer.problem or "")) == is_cut
