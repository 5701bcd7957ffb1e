"""The `trl_tldr` command, with FSDP2 allowed on a CPU."""

import sys

import tiny

from trl_tldr.cli import main

tiny.let_engines_start_on_cpu()
sys.exit(main())
