"""Reading a Hugging Face or sentence-transformers model."""

from dataclasses import replace

from jax_mlm.hub.configs import import_classifier, import_config
from jax_mlm.hub.pooling_layer import without_pooling_layer
from jax_mlm.hub.repository import Repository
from jax_mlm.hub.sentence_files import read_sentence_files
from jax_mlm.hub.tokenizer_files import OwningModel, read_tokenizer_files
from jax_mlm.hub.weights import Tensors, import_weights, plain_names
from jax_mlm.models import Heads, Pretrained, model_def_of
from jax_mlm.utils import InputError, require

GENERATOR_FOLDER = "generator"


def import_model(name: str, revision: str | None = None) -> Pretrained:
    """Reads the model in a folder, or downloads it by its name on the Hub."""
    repository = Repository(name, revision)
    require(repository.file("config.json"), f"{name} is neither a run (no run.json) nor a model (no config.json)")
    try:
        model = without_pooling_layer(_import(repository))
    except InputError as error:
        if name in str(error):
            raise
        raise InputError(f"{name}: {error}") from error.__cause__
    if repository.folder and repository.file(f"{GENERATOR_FOLDER}/config.json"):
        return replace(model, generator=import_model(str(repository.folder / GENERATOR_FOLDER)))
    return model


def _import(repository: Repository) -> Pretrained:
    """The settings are checked first, so that a model that is refused is not downloaded."""
    theirs = repository.settings("config.json")
    family, config = import_config(theirs)
    architecture = " ".join(map(str, theirs.typed("architectures", list, [])))
    sentence = read_sentence_files(repository, "Classification" in architecture, config.width)
    classifier = import_classifier(family, config, theirs, architecture, sentence.activation)
    tokenizer, limit = read_tokenizer_files(repository.tokenizer_path(), OwningModel(family, theirs))
    family.check_vocabulary(theirs, tokenizer.vocabulary)
    theirs.refuse_others(family.harmless)
    size = tokenizer.vocabulary.size
    require(size <= config.vocab_size, f"the tokenizer has {size} entries, but the model only {config.vocab_size}")

    tensors = family.import_tensors(theirs, plain_names(family, repository.weights()))
    config = replace(config, **family.import_stored_options(config, tensors))
    if classifier:
        heads = Heads(classifier=classifier)
    else:
        # An embedding model may have kept the architecture's name of the model that it was trained from.
        needs_token_head = sentence.pooling.form == "sparse" if sentence.pooling else "ForMaskedLM" in architecture
        heads = Heads(tokens=needs_token_head or _has(tensors, family.tokens), detector=_has(tensors, family.detector))
    family.check_heads(config, heads)
    params = import_weights(family, config, heads, model_def_of(config, heads).shapes, tensors)
    if sentence.pooling:
        heads = replace(heads, dense=sentence.pooling.dense)
        params |= sentence.params

    limit = sentence.limit or limit or config.max_positions
    return Pretrained(
        name=repository.name,
        config=config,
        heads=heads,
        params=params,
        tokenizer=tokenizer.lowercased() if sentence.lowercase else tokenizer,
        max_length=int(min(limit, config.max_positions)),
        pooling=sentence.pooling,
        family=family.name,
        pooler=family.import_pooler(tensors),
        base_model=None if repository.folder else repository.name,
        notes=tuple(sentence.notes),
    )


def _has(tensors: Tensors, head: dict[str, str]) -> bool:
    """One weight is enough for a head to count, so that an incomplete head gives an error later."""
    return any(name.startswith(tuple(head.values())) for name in tensors)
