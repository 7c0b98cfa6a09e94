"""Runs the tasks that prepare a corpus: on a job's own hosts, or on one of datatrove's executors."""

from jax_mlm.cluster.executors import PrepareConfig, workers_for
from jax_mlm.cluster.workers import Report, Task, Workers
