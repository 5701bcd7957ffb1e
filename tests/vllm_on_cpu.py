"""What a real vLLM needs to take part in training on a CPU. Only vLLM's own environment can import this."""

import importlib
from functools import partial
from pathlib import Path
from weakref import WeakSet

import torch

LAYERS = WeakSet()  # of the engines that still hold their memory


def keep_plain_weights(layer, remove_weight):
    """The CPU backend would repack each linear layer once, and never look at new weights."""
    layer.cpu_linear = torch.nn.functional.linear
    LAYERS.add(layer)


# On import, because a server's worker imports this module for `WeightsFromFile` before it loads its model.
importlib.import_module("vllm.model_executor.layers.utils").dispatch_cpu_unquantized_gemm = keep_plain_weights


class WeightsFromFile:
    def load_file(self, file):
        self.get_model().load_weights(torch.load(file).items())


def send_by_file(client, metadata, weights):
    """In place of the transfer over NCCL."""
    torch.save(dict(weights), file := Path("weights.pt").resolve())
    call = {"method": "load_file", "args": [str(file)]}
    client.session.post(f"{client.base_url}/collective_rpc", json=call).raise_for_status()


def set_up_trainer():
    from trl.generation import vllm_client, vllm_generation

    # Compiling takes minutes here, and only in fp32 can the log-probabilities be compared closely.
    vllm_generation.LLM = partial(vllm_generation.LLM, enforce_eager=True, dtype="float32")
    vllm_client.VLLMClient.init_communicator = lambda *_, **__: None
    vllm_client.VLLMClient.update_named_params = send_by_file
