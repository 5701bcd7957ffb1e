import pytest
import tiny

SCRIPT = """
import logging, os, signal, sys
import accelerate, peft, torch, transformers, trl
trl.SFTTrainer, trl.RewardTrainer, trl.DPOTrainer, transformers.AutoModelForCausalLM

def attributes():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("trl", "transformers", "peft", "accelerate"):
            for key, value in list(vars(module).items()):
                if not key.startswith("_") or callable(value):
                    found[name, key] = value
                if isinstance(value, type):
                    found |= {(name, key, member): item for member, item in vars(value).items()}
    return found

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    logs = [(log.level, log.handlers[:]) for log in map(logging.getLogger, ("", "trl", "transformers"))]
    return dict(os.environ), handlers, logs, torch.get_default_dtype(), torch.get_rng_state().tolist()

before, set_before = attributes(), settings()
import trl_tldr, trl_tldr.pipeline.running.runner
for name in trl_tldr.__all__:
    getattr(trl_tldr, name)
after = attributes()
assert len(before) > 10_000 and settings() == set_before
print([key for key, value in before.items() if after.get(key) is not value])
"""


@pytest.mark.long
def test_importing_replaces_nothing_in_trl_or_transformers():
    assert tiny.run_python("-c", SCRIPT).stdout.strip() == "[]"
