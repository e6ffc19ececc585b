"""Entry point of ``python -m nn_class``."""

import sys

from nn_class.cli.main import main

sys.exit(main())
