"""Errors, storage and progress messages, which every other package uses."""

from jax_mlm.utils.errors import (
    InputError,
    TrainingError,
    TruncationWarning,
    one_line,
    require,
    require_at_least,
    require_share,
)
from jax_mlm.utils.hosts import Hosts
from jax_mlm.utils.iteration import one_behind
from jax_mlm.utils.plugins import check_config_class, import_plugins, import_submodules, require_extra
from jax_mlm.utils.progress import Monitor, Silent, printable
