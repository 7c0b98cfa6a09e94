import resource
import shutil

from helpers import assert_same_weights, logged, output_of, settings, start_training
from jax_mlm import train


def with_files_limited(size, overrides):
    """A limit on file sizes fails the same writes that a full disk would."""
    # Python would leave bytecode that is cut off at the limit, and every later import of that module would fail.
    environment = {"PYTHONDONTWRITEBYTECODE": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    process = start_training(overrides, env=environment)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, size))
    return output_of(process, 1)


def test_a_checkpoint_that_cannot_be_written_loses_nothing(finished, corpus, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    for step in (8, 10):
        shutil.rmtree(run / "checkpoints" / str(step))
    output = with_files_limited(32_000, settings(corpus, run))
    assert "error: A checkpoint could not be written" in output and "too large" in output, output
    assert "Traceback" not in output, output
    assert_same_weights(train(None, settings(corpus, run)), finished)
    assert logged(run) == logged(finished)


def test_any_other_failed_write_names_its_file(corpus, tmp_path):
    output = with_files_limited(8000, settings(corpus, tmp_path / "run", data__cache_dir=str(tmp_path / "cache")))
    assert f"File too large: '{tmp_path}/cache/tokenizers/" in output
