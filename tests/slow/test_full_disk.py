import resource
import shutil

from helpers import assert_same_weights, logged, output_of, settings, start_training
from jax_mlm import train


def test_a_checkpoint_that_cannot_be_written_loses_nothing(finished, corpus, tmp_path):
    """A limit on file sizes fails the same writes that a full disk would."""
    run = shutil.copytree(finished, tmp_path / "run")
    for step in (8, 10):
        shutil.rmtree(run / "checkpoints" / str(step))
    process = start_training(settings(corpus, run), env={"JAX_ENABLE_COMPILATION_CACHE": "false"})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (32_000, 32_000))
    assert "error: A checkpoint could not be written" in output_of(process, 1)
    assert_same_weights(train(None, settings(corpus, run)), finished)
    assert logged(run) == logged(finished)
