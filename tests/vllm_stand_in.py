"""As much of vLLM as TRL needs, as a server on loopback and colocated. It samples from its own copy of the model."""

import copy
import gc
import json
import os
import threading
import weakref
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import tiny
import torch
from torch import distributed
from transformers import GPTNeoXModel, set_seed
from trl.generation import vllm_client, vllm_generation


@torch.no_grad()
def complete(model, prompt, request, distortion=1.0, generator=None):
    """As in vLLM, a request's seed starts anew for each of its prompts."""
    if request.get("seed") is not None:
        generator = torch.Generator().manual_seed(request["seed"])
    tokens, logprobs = [], []
    while len(tokens) < request["max_tokens"] and not {*tokens} & {*request.get("stop_token_ids", ())}:
        logits = model(torch.tensor([prompt + tokens])).logits[0, -1].cpu()
        distribution = (distortion * logits / request["temperature"]).log_softmax(0)
        tokens.append(torch.multinomial(distribution.exp(), 1, generator=generator).item())
        logprobs.append(distribution[tokens[-1]].item())
    return tokens, logprobs


def pretend_installed(monkeypatch):
    for module in (vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda *_, **__: True)
    monkeypatch.setattr("trl_tldr.models.generation.vllm.is_vllm_available", lambda: True)


class Server(ThreadingHTTPServer):
    request_queue_size = 256


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "tiny"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.path != "/v1/completions":
            return self.reply({"success": True})
        self.server.requests.append(request)
        self.reply({"choices": [self.complete(prompt, request) for prompt in request["prompt"]]})

    def complete(self, prompt, request):
        tokens, logprobs = complete(self.server.model, prompt, request, self.server.distortion, self.server.generator)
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
    with Server(("127.0.0.1", 0), Handler) as server:
        server.model, server.requests, server.distortion, server.syncs = model, [], 1.0, 0
        server.generator, server.url = torch.Generator().manual_seed(0), f"http://127.0.0.1:{server.server_port}"

        def receive(_, metadata, weights):
            server.syncs += 1
            model.load_state_dict({name: weight.clone() for name, weight in weights})  # while an adapter is merged

        def connect(client, **_):
            assert not server.is_connected, "An earlier client still listens on the group's port."
            server.is_connected = True

        server.is_connected = False
        pretend_installed(monkeypatch)
        monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", connect)
        monkeypatch.setattr(
            vllm_client.VLLMClient, "close_communicator", lambda _: vars(server).update(is_connected=False)
        )
        monkeypatch.setattr(vllm_client.VLLMClient, "update_named_params", receive)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class SamplingParams(SimpleNamespace):
    seed = None

    def clone(self):
        return copy.copy(self)


class Compiled:
    """The base that vLLM adds to a class of transformers."""


def take_over(cls):
    """Afterwards a model of this class can be made only inside vLLM, and only such a model can be called."""
    if Compiled in cls.__bases__:
        return
    initialize = cls.__init__

    def initialize_inside_vllm(model, *args, **kwargs):
        assert LLM.is_starting, "vLLM's config is not set."
        initialize(model, *args, **kwargs)
        model.do_not_compile = True

    cls.__bases__ += (Compiled,)
    cls.__init__ = initialize_inside_vllm
    cls.__call__ = lambda model, *args, **kwargs: model.do_not_compile and model.forward(*args, **kwargs)


def destroy_groups(own):
    distributed.destroy_process_group(own)
    distributed.destroy_process_group()


class LLM:
    """Does to its process what vLLM 0.32 does when it runs GPT-NeoX."""

    is_starting = False

    def __init__(self, seed, max_model_len, **_):
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        self.group, self.length, self.requests = distributed.new_group(), max_model_len, []
        take_over(GPTNeoXModel)
        LLM.is_starting = True
        self.model = tiny.policy(seed=9)
        LLM.is_starting = False
        set_seed(seed)
        torch.set_float32_matmul_precision("highest")
        os.environ["LOCAL_WORLD_SIZE"] = "1"

        model, requests = self.model, self.requests
        model.load_weights = lambda weights: model.load_state_dict(dict(weights), strict=False)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=model))
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=worker),
            engine_core=SimpleNamespace(shutdown=weakref.finalize(self, destroy_groups, self.group)),
            add_request=lambda _, prompt, params: requests.append((prompt["prompt_token_ids"], vars(params))),
        )

    def generate(self, prompts, sampling_params, **_):
        assert isinstance(self.model.gpt_neox, Compiled) and distributed.get_world_size(self.group) == 1
        assert not torch.is_autocast_enabled(tiny.DEVICE.type), "vLLM runs under autocast."
        self.requests.clear()
        for number, prompt in enumerate(prompts):
            self.llm_engine.add_request(str(number), prompt, sampling_params)
        return [self._answer(prompt, request) for prompt, request in self.requests]

    def _answer(self, prompt, request):
        most = min(request["max_tokens"], (self.length or 2048) - len(prompt))
        tokens, logprobs = complete(self.model, prompt, request | {"max_tokens": most})
        steps = [{token: SimpleNamespace(logprob=own, rank=1)} for token, own in zip(tokens, logprobs, strict=True)]
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=tokens, logprobs=steps)])

    def apply_model(self, function):
        return [function(self.model)]

    def reset_prefix_cache(self):
        pass


@contextmanager
def colocating(monkeypatch):
    """Gives the options of each engine that has started. Whatever the engines leave behind is put right."""
    started = []
    pretend_installed(monkeypatch)
    monkeypatch.setattr(vllm_generation, "LLM", lambda **options: started.append(options) or LLM(**options), False)
    monkeypatch.setattr(vllm_generation, "SamplingParams", SamplingParams, False)
    bases, initialize = GPTNeoXModel.__bases__, GPTNeoXModel.__init__
    try:
        with mock.patch.dict(os.environ):
            yield started
    finally:
        if Compiled in GPTNeoXModel.__bases__:
            GPTNeoXModel.__bases__, GPTNeoXModel.__init__ = bases, initialize
            del GPTNeoXModel.__call__
        gc.collect()
        if distributed.is_initialized():
            distributed.destroy_process_group()
