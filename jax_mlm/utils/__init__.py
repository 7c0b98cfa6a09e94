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
from jax_mlm.utils.limits import (
    CONVERSION_BYTES,
    CONVERSION_SECONDS,
    MAX_CLASSES,
    MAX_EXPANSION,
    MAX_FIELDS,
    MAX_LABEL,
    MAX_RECORD,
    MAX_YAML_BYTES,
    MAX_YAML_DEPTH,
    MAX_YAML_VALUES,
)
from jax_mlm.utils.plugins import check_config_class, import_plugins, import_submodules, require_extra
from jax_mlm.utils.progress import Monitor, OnlyProgress, Silent, printable
