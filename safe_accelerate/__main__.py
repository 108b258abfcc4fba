"""`python -m safe_accelerate`."""

import sys

from .cli import main

sys.exit(main())
