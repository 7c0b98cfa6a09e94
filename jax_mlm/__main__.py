"""`python -m jax_mlm`, the same as `jax-mlm`."""

import sys

from jax_mlm.cli.main import main

sys.exit(main())
