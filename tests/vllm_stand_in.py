"""As much of a vLLM server as TRL's client needs, on loopback. It samples from its own copy of the model."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from trl.generation import vllm_client, vllm_generation


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "tiny"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.path != "/v1/completions":
            return self.reply({"success": True})
        self.server.requests.append(request)
        self.reply({"choices": [self.complete(prompt, request) for prompt in request["prompt"]]})

    @torch.no_grad()
    def complete(self, prompt, request):
        tokens, logprobs = [], []
        while len(tokens) < request["max_tokens"] and not {*tokens} & {*request["stop_token_ids"]}:
            logits = self.server.model(torch.tensor([prompt + tokens])).logits[0, -1].cpu()
            distribution = (self.server.distortion * logits / request["temperature"]).log_softmax(0)
            tokens.append(torch.multinomial(distribution.exp(), 1, generator=self.server.generator).item())
            logprobs.append(distribution[tokens[-1]].item())
        named = [f"token_id:{token}" for token in tokens]
        steps = {"tokens": named, "token_logprobs": logprobs, "top_logprobs": [None] * len(tokens)}
        return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": steps}

    def reply(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(model, monkeypatch):
    """The real server gets its weights over NCCL, which needs a GPU. Here they are copied."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model, server.requests, server.distortion, server.syncs = model, [], 1.0, 0
        server.generator, server.url = torch.Generator().manual_seed(0), f"http://127.0.0.1:{server.server_port}"

        def receive(_, metadata, weights):
            server.syncs += 1
            model.load_state_dict({name: weight.clone() for name, weight in weights})  # while an adapter is merged

        for module in (vllm_client, vllm_generation):
            monkeypatch.setattr(module, "is_vllm_available", lambda *_, **__: True)
        monkeypatch.setattr("trl_tldr.models.generation.vllm.is_vllm_available", lambda: True)
        monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None)
        monkeypatch.setattr(vllm_client.VLLMClient, "update_named_params", receive)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
