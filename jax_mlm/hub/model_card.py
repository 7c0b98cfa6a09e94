"""The README.md of an export. It says only what the model and its run recorded."""

import re
from typing import Any, NamedTuple

import yaml

from jax_mlm.intervals import with_bounds
from jax_mlm.models import ClassifierConfig, Pooling, Pretrained

LISTED_LABELS = 50
_EMBED = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer(MODEL)
queries = model.encode_query(["How do cats show that they are content?"])
documents = model.encode_document(["Cats purr.", "Dogs bark."])
print(model.similarity(queries, documents))"""
_RERANK = """from sentence_transformers import CrossEncoder

model = CrossEncoder(MODEL)
print(model.rank("How do cats show that they are content?", ["Cats purr.", "Dogs bark."]))"""
_PIPELINE = """from transformers import pipeline

model = pipeline("{task}", MODEL{options})
print(model({text}))"""
_GENERATE = """from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL)
output = model.generate(**tokenizer("The cat purrs.", return_tensors="pt"), max_new_tokens=32)
print(tokenizer.decode(output[0]))"""
_ANSWER = """from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForQuestionAnswering.from_pretrained(MODEL)
inputs = tokenizer("Where does the cat purr?", "The cat purrs in Rome.", return_tensors="pt")
output = model(**inputs)
print(tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))"""
_STATES = """from transformers import AutoModel, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
print(model(**tokenizer("The cat purrs.", return_tensors="pt")).last_hidden_state.shape)"""


class Usage(NamedTuple):
    library: str
    task: str | None  # The Hub's name for it.
    summary: str  # A sentence on what the model does.
    code: str


def model_card(model: Pretrained, architecture: str, parameters: int, name: str | None, notes: list[str]) -> str:
    """`name` is the model's name on the Hub, if it is published. `notes` are sentences about the exported files."""
    usage = _usage(model)
    history = model.history()
    config = model.config
    metadata = {
        "library_name": usage.library,
        "pipeline_tag": usage.task,
        "tags": ["jax-mlm"],
        "base_model": model.base_model,
        "datasets": history.get("datasets"),
    }
    metadata = {key: value for key, value in metadata.items() if value}
    title = _escaped(name.rpartition("/")[2]) if name else architecture
    location = f'MODEL = "{name}"' if name else 'MODEL = "."  # The folder that holds this file.'
    imports, _, rest = usage.code.partition("\n\n")
    sizes = f"{parameters:,} parameters in {config.layers} layers of width {config.width}"
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {title}",
        f"{usage.summary} It is a {architecture} with {sizes}, and reads up to {model.max_length:,} tokens.",
        f"```python\n{imports}\n\n{location}\n{rest}\n```",
        *notes,
        *_training(model, history),
        "## Licence",
        "No licence is stated. The terms of the training data, and of any starting model, may apply.",
    ]
    return "\n\n".join(parts) + "\n"


def _usage(model: Pretrained) -> Usage:
    head = model.heads.classifier
    if model.pooling and (model.pooling.form != "dense" or not head):
        return _embedding_usage(model.pooling, model.config.width)
    if head and head.pooling and len(head.labels) == 1 and model.texts != 1:
        return Usage("sentence-transformers", "text-ranking", "This model gives a pair of texts a score.", _RERANK)
    if head and head.finds_answers:
        return Usage("transformers", "question-answering", "This model finds a question's answer in a text.", _ANSWER)
    if head:
        return _classifier_usage(head, model.texts)
    if model.config.decoder_layers:
        return Usage("transformers", None, "This model turns a text into another text.", _GENERATE)
    if model.heads.tokens and "mask" in model.tokenizer.roles:
        code = _PIPELINE.format(task="fill-mask", options="", text='f"The cat {model.tokenizer.mask_token}."')
        return Usage("transformers", "fill-mask", "This encoder predicts masked tokens, and can be fine-tuned.", code)
    return Usage("transformers", "feature-extraction", "This encoder is meant to be fine-tuned.", _STATES)


def _embedding_usage(pooling: Pooling, width: int) -> Usage:
    if pooling.form == "sparse":
        summary = "This model turns a text into weighted terms."
        code = _EMBED.replace("SentenceTransformer", "SparseEncoder")
        return Usage("sentence-transformers", "feature-extraction", summary, code)
    if pooling.form == "tokens":
        summary = f"This model turns each token of a text into a vector of {pooling.size(width)} numbers."
        code = _EMBED.replace("SentenceTransformer", "MultiVectorEncoder")
        return Usage("sentence-transformers", "feature-extraction", summary, code)
    summary = f"This model turns a text into a vector of {pooling.size(width)} numbers."
    return Usage("sentence-transformers", "sentence-similarity", summary, _EMBED)


def _classifier_usage(head: ClassifierConfig, texts: int | None) -> Usage:
    task = "text-classification" if head.pooling else "token-classification"
    if len(head.labels) == 1:
        summary = "This model gives a text a score."
        options = ', function_to_apply="none"'
    else:
        listed = ", ".join(_escaped(label) for label in head.labels[:LISTED_LABELS])
        if len(head.labels) > LISTED_LABELS:
            listed += ", ..."
        summary = f"This model labels {'texts' if head.pooling else 'words'}: {listed}."
        options = ", top_k=None" if head.pooling else ""
    text = '"The cat purrs in Rome."'
    if texts == 2:
        text = f'{{"text": {text}, "text_pair": "It is content."}}'
    return Usage("transformers", task, summary, _PIPELINE.format(task=task, options=options, text=text))


def _training(model: Pretrained, history: dict[str, Any]) -> list[str]:
    if not history:
        source = f" from {_escaped(model.base_model)}" if model.base_model else ""
        return ["## Training", f"jax-mlm converted this model{source}, and has no record of its training."]
    if model.base_model:
        start = f"weights that come from {_escaped(model.base_model)}"
    elif history["warm_start"]:
        start = "an earlier model that is not public"
    else:
        start = "random weights"
    steps = f"These are the weights after step {history['step']:,} of {history['steps']:,}."
    if history["step"] == 0:
        steps = "These are the starting weights, because no step of the training beat them."
    data = "; ".join(map(_escaped, history["train"]))
    parts = ["## Training", f"jax-mlm trained it from {start}, on {data}. {steps}"]
    stages = history["stages"]
    for number, recipe in enumerate(stages, 1):
        parts.append(_table(f"Setting of stage {number}" if len(stages) > 1 else "Setting", recipe))
    if scores := with_bounds(history["scores"]):
        bias = ""
        if history["scored_on_training_data"]:
            bias = " The model was trained on this data, so the scores say little about new data."
        elif history["chosen_on_scores"]:
            bias = " The same data chose this step, so expect somewhat lower scores on new data."
        where = "; ".join(map(_escaped, history["validation"]))
        parts += ["## Scores", f"They are measured on {where}, with 95% intervals.{bias}", _table("Metric", scores)]
    return parts


def _table(title: str, rows: dict[str, Any]) -> str:
    lines = [f"| {title} | Value |", "|---|---|"]
    lines += [f"| `{key}` | {_escaped(value)} |" for key, value in rows.items()]
    return "\n".join(lines)


def _escaped(text: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(str(text).split()))
