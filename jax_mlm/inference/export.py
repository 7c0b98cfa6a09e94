"""`export`: a folder or a repository on the Hub, with an ONNX file that has been compared with the model."""

import logging
import shutil
import tempfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jax_mlm.hub.configs import export_config
from jax_mlm.hub.exporting import check_destination, export_model
from jax_mlm.hub.families.base import family_of
from jax_mlm.hub.publishing import hub_name, publish, without_private_names
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.models import ClassifierConfig, Heads, Pretrained, parameter_count, pooled
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import SequencePacker, make_sequence
from jax_mlm.utils import TrainingError, require, require_extra
from jax_mlm.utils.storage import Path, as_path, is_remote, naming, walk

TOLERANCE = 1e-3  # A float32 file is refused if it differs by more than this share of the largest output.
LARGEST_FILE = 450_000_000  # Parameters. Protocol Buffers end at 2 GiB, so more go into a second file.
_SAMPLES = ("The committee met on Tuesday, and agreed to publish its report in the spring. " * 9, "Cats purr.", "Why?")


@dataclass
class Exported:
    notes: list[str] = field(default_factory=list)
    onnx_difference: float | None = None  # The largest absolute difference from the model's own output.


def export(
    model: Pretrained, destination: str, onnx: bool = False, int8: bool = False, public: bool = False
) -> Exported:
    name, result = hub_name(destination), Exported()
    require(onnx or not int8, "--int8 applies to the ONNX file, so add --onnx")
    require(name or not public, "--public applies only to hf://OWNER/NAME")
    model = without_private_names(model) if name else model
    with tempfile.TemporaryDirectory() as scratch:
        folder, draft = Path(scratch) / "model" if name else as_path(destination), Path(scratch) / "onnx"
        check_destination(folder)
        if onnx:
            result.onnx_difference = _write_onnx(model, draft, int8)
            kind = "with int8 weights" if int8 else "in float32"
            result.notes.append(
                f"onnx/model.onnx holds the model {kind}. On sample texts, its outputs in ONNX Runtime differ from "
                f"jax-mlm's by at most {result.onnx_difference:.1e}."
            )
        result.notes = export_model(model, folder, name, result.notes) + result.notes
        for file in walk(draft) if onnx else ():
            _copy(file, folder / "onnx" / file.name)
        if name:
            publish(folder, name, public)
    return result


def _copy(source: Path, target: Path) -> None:
    if not is_remote(target):
        target.parent.mkdir(exist_ok=True)
    with naming(target), source.open("rb") as stored, target.open("wb") as copy:
        shutil.copyfileobj(stored, copy)


def _write_onnx(model: Pretrained, folder: Path, int8: bool) -> float:
    """Writes `model.onnx`, and returns its largest difference from the model."""
    require(not model.config.decoder_layers, "--onnx is for encoders, and this model has a decoder")
    is_sparse = model.pooling and model.pooling.form == "sparse"
    require(not is_sparse, "--onnx leaves the token head out, which a sparse retriever needs. Export without --onnx")
    heads = Heads(classifier=model.heads.classifier)
    export_config(family_of(model.config, heads, model.family), model.config, heads, model.tokenizer.vocabulary)
    require_extra("onnx", "--onnx", "onnx", "onnxruntime")
    import onnx

    from jax_mlm.hub.onnx_graph import EncoderGraph

    folder.mkdir()
    path, large = str(folder / "model.onnx"), parameter_count(model.params) > LARGEST_FILE
    onnx.save(EncoderGraph(model).build(), path, save_as_external_data=large, location="model.onnx_data")
    inputs, expected = _reference(model)
    if not (difference := _difference(path, inputs, expected)) <= TOLERANCE * max(np.abs(expected).max(), 1):
        raise TrainingError(f"The ONNX file differs from the model by {difference:.1e}, so nothing was exported")
    if not int8:
        return difference
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # It advises a step that our graphs do not need.
    try:
        # With 7 of the 8 bits, the sums do not overflow on processors without VNNI.
        quantize_dynamic(path, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(logging.NOTSET)
    (folder / "model.onnx_data").unlink(missing_ok=True)
    return _difference(path, inputs, expected)


def _reference(model: Pretrained) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A padded batch of sample pairs, and the model's output for it, without the padding's."""
    runner, vocabulary, head = InferenceRunner(model, "float32"), model.tokenizer.vocabulary, model.heads.classifier
    encoded, length = model.tokenizer.encode(_SAMPLES), min(model.max_length, 160)
    sequences = [make_sequence(vocabulary, length, ids, encoded[1]) for ids in encoded]
    batch = SequencePacker(sequences).pack(
        length, 1, vocabulary.pad, -(-len(sequences) // runner.devices) * runner.devices
    )
    outputs, used = np.asarray(runner.run(_outputs, batch, head)), batch["sequence"][:, 0] >= 0
    names = {"input_ids": "tokens", "attention_mask": "segments", "token_type_ids": "types"}
    return {name: batch[names[name]][used].astype(np.int64) for name in model.input_names}, outputs[used]


def _outputs(module: Any, batch: Batch, head: ClassifierConfig | None) -> Any:
    if head and head.pooling:
        return module.classifier(pooled(module, batch, head.pooling))[:, 0]
    hidden = module(batch["tokens"], batch["segments"], types=batch["types"] if module.config.token_types > 1 else None)
    return module.classifier(hidden) if head else hidden


def _difference(path: str, inputs: dict[str, np.ndarray], expected: np.ndarray) -> float:
    import onnxruntime

    [found] = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)
    return float(np.abs(found - expected)[inputs["attention_mask"] > 0 if found.ndim == 3 else ...].max())
