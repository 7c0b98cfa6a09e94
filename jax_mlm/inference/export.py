"""`export`: a folder or a repository on the Hub, with an ONNX file that has been compared with the model."""

import logging
import shutil
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_mlm.hub.configs import export_config
from jax_mlm.hub.exporting import check_destination, export_model
from jax_mlm.hub.families.base import family_of
from jax_mlm.hub.publishing import hub_name, publish, without_private_names
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.models import ClassifierConfig, Heads, Pretrained, parameter_count, pooled, states
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import SequencePacker, make_sequence
from jax_mlm.utils import TrainingError, require, require_extra
from jax_mlm.utils.storage import Path, as_path, is_remote, naming, walk

TOLERANCE = 1e-3  # A float32 file is refused if it differs by more than this share of the largest output.
MOST_PARAMETERS_IN_ONE_FILE = 450_000_000  # Protocol Buffers end at 2 GiB, so more go into a second file.
SAMPLE_TOKENS = 160
_SAMPLES = ("The committee met on Tuesday, and agreed to publish its report in the spring. " * 9, "Cats purr.", "Why?")
# Our batch's key for each input. With one sequence in a row, `segments` is 1 for a token and 0 for padding.
_BATCH_KEYS = {"input_ids": "tokens", "attention_mask": "segments", "token_type_ids": "types"}


@dataclass(frozen=True)
class Exported:
    notes: list[str]
    onnx_difference: float | None  # The largest absolute difference from the model's own output.


def export(
    model: Pretrained, destination: str, onnx: bool = False, int8: bool = False, public: bool = False
) -> Exported:
    """Writes `model` to a new folder, or publishes it if `destination` is hf://OWNER/NAME."""
    repository = hub_name(destination)
    require(onnx or not int8, "--int8 applies to the ONNX file, so add --onnx")
    require(repository or not public, "--public applies only to hf://OWNER/NAME")
    if repository:
        model = without_private_names(model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model" if repository else as_path(destination)
        check_destination(folder)

        # The ONNX file is made first and elsewhere, so that nothing is exported if it is refused.
        onnx_draft = Path(scratch) / "onnx"
        onnx_difference = None
        onnx_notes = []
        if onnx:
            onnx_difference = _write_onnx(model, onnx_draft, int8)
            onnx_notes.append(_onnx_note(onnx_difference, int8))

        notes = export_model(model, folder, repository, onnx_notes)
        if onnx:
            for file in walk(onnx_draft):
                _copy(file, folder / "onnx" / file.name)
        if repository:
            publish(folder, repository, public)
    return Exported(notes + onnx_notes, onnx_difference)


def _onnx_note(difference: float, int8: bool) -> str:
    precision = "with int8 weights" if int8 else "in float32"
    return (
        f"onnx/model.onnx holds the model {precision}. On sample texts, its outputs in ONNX Runtime differ from "
        f"jax-mlm's by at most {difference:.1e}."
    )


def _copy(source: Path, target: Path) -> None:
    if not is_remote(target):
        target.parent.mkdir(exist_ok=True)
    with naming(target), source.open("rb") as stored, target.open("wb") as copy:
        shutil.copyfileobj(stored, copy)


def _write_onnx(model: Pretrained, folder: Path, int8: bool) -> float:
    """Writes `model.onnx`, and returns its largest difference from the model."""
    _check_has_onnx_form(model)
    require_extra("onnx", "--onnx", "onnx", "onnxruntime")
    import onnx

    from jax_mlm.hub.onnx_graph import EncoderGraph

    folder.mkdir()
    path = str(folder / "model.onnx")
    is_large = parameter_count(model.params) > MOST_PARAMETERS_IN_ONE_FILE
    onnx.save(EncoderGraph(model).build(), path, save_as_external_data=is_large, location="model.onnx_data")

    inputs, expected = _reference(model)
    difference = _difference(path, inputs, expected)
    agrees = difference <= TOLERANCE * max(np.abs(expected).max(), 1)  # It is false for NaN too.
    if not agrees:
        raise TrainingError(f"The ONNX file differs from the model by {difference:.1e}, so nothing was exported")
    if not int8:
        return difference
    _quantise(path)
    (folder / "model.onnx_data").unlink(missing_ok=True)
    return _difference(path, inputs, expected)


def _check_has_onnx_form(model: Pretrained) -> None:
    require(not model.config.decoder_layers, "--onnx is for encoders, and this model has a decoder")
    is_sparse = model.pooling is not None and model.pooling.form == "sparse"
    require(not is_sparse, "--onnx leaves the token head out, which a sparse retriever needs. Export without --onnx")
    heads = Heads(classifier=model.heads.classifier)
    family = family_of(model.config, heads, model.family)
    export_config(family, model.config, heads, model.tokenizer.vocabulary)  # It refuses what the family cannot hold.


def _quantise(path: str) -> None:
    """Replaces the ONNX file by one with int8 weights."""
    from onnxruntime.quantization import quantize_dynamic

    disabled_before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises a step that our graphs do not need.
    try:
        # With 7 of the 8 bits, the sums do not overflow on processors without VNNI.
        quantize_dynamic(path, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(disabled_before)


def _reference(model: Pretrained) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Sample pairs as the ONNX file's inputs `[rows, length]`, and the model's own output for them."""
    runner = InferenceRunner(model, "float32")
    vocabulary = model.tokenizer.vocabulary
    length = min(model.max_length, SAMPLE_TOKENS)
    encoded = model.tokenizer.encode(_SAMPLES)
    pairs = [make_sequence(vocabulary, length, ids, encoded[1]) for ids in encoded]
    # Each row holds one pair. The runner may need more rows than that, and those stay empty.
    batch = SequencePacker(pairs).pack(length, 1, vocabulary.pad, runner.rows_for(len(pairs)))
    outputs = np.asarray(runner.run(_outputs, batch, model.heads.classifier))
    used_rows = batch["sequence"][:, 0] >= 0
    inputs = {name: batch[_BATCH_KEYS[name]][used_rows].astype(np.int64) for name in model.input_names}
    return inputs, outputs[used_rows]


def _outputs(module: Any, batch: Batch, head: ClassifierConfig | None) -> Any:
    """What the ONNX file gives: a head's logits for each text or for each token, or the hidden states."""
    if head and head.pooling:
        return module.classifier(pooled(module, batch, head.pooling))[:, 0]
    hidden = states(module, batch)
    return module.classifier(hidden) if head else hidden


def _difference(path: str, inputs: dict[str, np.ndarray], expected: np.ndarray) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = np.stack(session.run(None, inputs), -1)  # An answer's starts and ends are two outputs.
    differences = np.abs(outputs.reshape(expected.shape) - expected)
    if differences.ndim == 3:  # There is an output for each token, and those of the padding mean nothing.
        differences = differences[inputs["attention_mask"] > 0]
    return float(differences.max())
