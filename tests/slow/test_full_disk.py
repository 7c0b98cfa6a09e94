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
    output = output_of(process, 1)
    assert "error: A checkpoint could not be written" in output and "too large" in output, output
    assert "Traceback" not in output, output
    assert_same_weights(train(None, settings(corpus, run)), finished)
    assert logged(run) == logged(finished)


def test_any_other_failed_write_names_its_file(corpus, tmp_path):
    process = start_training(settings(corpus, tmp_path / "run", data__cache_dir=str(tmp_path / "cache")))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, 8000))
    assert f"File too large: '{tmp_path}/cache/tokenizers/" in output_of(process, 1)
