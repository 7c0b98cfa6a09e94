"""What is learned. Each objective is one file that registers itself, and all run on the same step and loop."""

from jax_mlm.utils import import_submodules

import_submodules(__name__)
