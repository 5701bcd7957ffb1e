import sys

from trl_tldr.cli import main

sys.exit(main())
