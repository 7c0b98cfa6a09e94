"""The one place where features that are built on training attach to a run, as hooks.

The rest of `training` knows none of them. Each is imported only by a run that uses it.
"""

from jax_mlm.config.schema import RunConfig
from jax_mlm.training.setup.hooks import SetupHooks
from jax_mlm.utils import Hosts, Monitor


def data_hooks(config: RunConfig, monitor: Monitor) -> SetupHooks:
    """How the run gets its examples, its first weights and its validation."""
    if config.rankers:
        from jax_mlm.search.adapt.hooks import AdaptHooks

        return AdaptHooks(config, monitor)
    if config.data.negatives_from:
        from jax_mlm.search.mining_hooks import MiningHooks

        return MiningHooks(config, monitor)
    return SetupHooks(config, monitor)


def training_hooks(config: RunConfig, hosts: Hosts, monitor: Monitor) -> SetupHooks:
    """`data_hooks`, and what only a run that trains needs. The probes are read here, before any long work."""
    hooks = data_hooks(config, monitor)
    if config.evaluation.probes:
        from jax_mlm.evaluation.probes import ProbeHook

        hooks.for_the_loop.append(ProbeHook(config.evaluation.probes, hosts, monitor))
    if config.init_from and (config.data.validation or config.example_format):
        from jax_mlm.evaluation.training_data import SeenDataWarning

        hooks.for_the_loop.append(SeenDataWarning())
    return hooks
