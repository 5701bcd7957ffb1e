"""`trl_tldr run`, held up on the second machine after step `HOLD_AT`, while a file `hold-STAGE` exists."""

import os
import sys
import time
from pathlib import Path

from transformers import TrainerCallback

import trl_tldr


class Hold(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        stage, is_due = Path(args.output_dir).name, state.global_step == int(os.environ.get("HOLD_AT", 1))
        while is_due and args.process_index == 1 and Path(f"hold-{stage}").exists():
            Path(f"held-{stage}").touch()
            time.sleep(0.1)


trl_tldr.run(sys.argv[1], sys.argv[2:], callbacks=[Hold()])
