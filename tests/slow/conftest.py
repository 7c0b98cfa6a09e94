"""These tests run on eight simulated devices, as a run on a TPU host does."""

import jax

jax.config.update("jax_num_cpu_devices", 8)
