"""A run's tokenizer, corpus and objective, for the benchmarks that need them without `train`."""

from jax_mlm.config.overrides import Overrides
from jax_mlm.config.request import read_request
from jax_mlm.training.features import data_hooks
from jax_mlm.training.setup.job import Job, build_job
from jax_mlm.training.setup.start import resolve_run
from jax_mlm.utils import Hosts, Silent


def new_job(config: str, overrides: Overrides) -> Job:
    start = resolve_run(read_request(config, overrides), None, Silent())
    return build_job(start, data_hooks(start.config, Silent()), Hosts(), Silent())
