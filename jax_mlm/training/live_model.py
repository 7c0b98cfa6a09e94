"""The model that a run is training, in the form that `load` gives, for hooks that score it between two steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from jax.experimental import multihost_utils

from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.models import TEACHER, Params, without
from jax_mlm.training.setup.job import Job
from jax_mlm.utils import Silent


class LiveModel:
    """It keeps one runner, so that only the first evaluation compiles."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._runner: InferenceRunner | None = None

    @contextmanager
    def with_weights(self, params: Params) -> Iterator[tuple[Model, InferenceRunner] | None]:
        """All hosts must enter it, to gather the weights. Only the first gets the model, and the others get None."""
        gathered = multihost_utils.process_allgather(without(params, TEACHER), tiled=True)
        if not self._job.hosts.is_main:
            yield None
            return
        config = self._job.config
        pretrained = replace(self._job.as_model(gathered), max_length=config.data.length)
        without_weights = replace(pretrained, params={})
        if self._runner is None:
            self._runner = InferenceRunner(without_weights, config.compute.dtype)
        self._runner.hold(pretrained)
        model = Model(pretrained, config.compute.dtype, self._runner)
        with reporting_truncation(model, Silent()):
            yield model, self._runner
        self._runner.hold(without_weights)  # Training needs the memory back.
