"""The Hugging Face model families. Each is one file that registers itself."""

from jax_mlm.utils import import_submodules

import_submodules(__name__)
