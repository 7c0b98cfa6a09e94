"""Converts weights by a family's tables. A weight that is unknown, missing or of the wrong shape is an error."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from jax_mlm.hub.families.base import Family
from jax_mlm.models import Heads, ModelConfig, Params
from jax_mlm.utils import require

Tensors = dict[str, np.ndarray]
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}  # Their names for the parameters in our modules.
_BY_TOKEN = ("embeddings.tokens", "token_head.bias", "output")  # Padded to `padded_vocab` on our side.


class Place(NamedTuple):
    """Where one of our parameters is in their weights: it is block `part` of the `parts` in the tensor `name`."""

    name: str
    part: int
    parts: int
    transposed: bool


def _places(family: Family, config: ModelConfig, heads: Heads, params: Params) -> dict[str, Place]:
    has_head = heads != Heads()
    trunk = f"{family.trunk}." if family.trunk and has_head else ""
    table = {ours: trunk + theirs for ours, theirs in family.body.items()} | family.tokens | family.detector
    if heads.classifier and heads.classifier.finds_answers:
        table |= family.answerer
    elif heads.classifier:
        table |= family.sequence if heads.classifier.pooling else family.tagger
    return {name: _place(family, config, table, name) for name in params}


def _place(family: Family, config: ModelConfig, table: dict[str, str], name: str) -> Place:
    """Looks up one of our names. The table lists either the parameter itself, or the module that holds it."""
    layer_numbers = re.findall(r"\.(\d+)\.", name)
    key = re.sub(r"\.\d+\.", ".{}.", name)
    leaf = None
    if key not in table:
        key, _, leaf = key.rpartition(".")
    theirs, _, block = family.weight_name(config, table[key].format(*layer_numbers)).partition("#")
    if leaf:
        theirs += f".{_LEAVES[leaf]}"
    part, parts = (block or "0/1").split("/")
    return Place(theirs, int(part), int(parts), transposed=leaf == "kernel")


def plain_names(family: Family, tensors: Tensors) -> Tensors:
    """Removes the trunk's prefix, which only models with a head have, and updates the old names of norms."""
    renamed = {}
    for name, tensor in tensors.items():
        name = _without_trunk(family, name)
        name = re.sub(r"\.gamma$", ".weight", name)
        name = re.sub(r"\.beta$", ".bias", name)
        renamed[name] = tensor
    return renamed


def _without_trunk(family: Family, name: str) -> str:
    return name.removeprefix(f"{family.trunk}.")


def import_weights(family: Family, config: ModelConfig, heads: Heads, shapes: Params, tensors: Tensors) -> Params:
    """Converts their tensors to our parameters. The tensors must have gone through `plain_names`."""
    places = _places(family, config, heads, shapes)
    places = {name: place._replace(name=_without_trunk(family, place.name)) for name, place in places.items()}
    needed = {place.name for place in places.values()}
    tensors = _resolve_tied(family, tensors, needed)
    missing = sorted(needed - tensors.keys())
    require(not missing, f"{len(missing)} weight(s) are missing, or are not floats: {', '.join(missing[:5])}")
    unknown = sorted(name for name in tensors.keys() - needed if not re.fullmatch(family.unused, name))
    require(not unknown, f"{len(unknown)} weight(s) are unknown: {', '.join(unknown[:5])}")

    params = {}
    for name, place in places.items():
        shape = shapes[name].shape[::-1] if place.transposed else shapes[name].shape
        rows = config.vocab_size if name in _BY_TOKEN else shape[0]
        expected = (rows * place.parts, *shape[1:])
        tensor = tensors[place.name]
        require(tensor.shape == expected, f"{place.name} has shape {tensor.shape}, but the config needs {expected}")
        tensor = tensor[place.part * rows : (place.part + 1) * rows]
        tensor = np.pad(tensor, [(0, shape[0] - rows)] + [(0, 0)] * (tensor.ndim - 1))
        params[name] = np.ascontiguousarray(tensor.T if place.transposed else tensor)
    return params


def _resolve_tied(family: Family, tensors: Tensors, needed: set[str]) -> Tensors:
    """A file may store a tied weight under either of its names, or under both. This keeps the `needed` names."""
    tensors = dict(tensors)
    for alias, name in family.tied.items():
        if alias in needed:  # transformers 5 may leave T5's own output matrix tied.
            if name in tensors:
                tensors.setdefault(alias, tensors[name])
        elif alias in tensors:
            copy = tensors.pop(alias)
            original = tensors.setdefault(name, copy)
            require(np.array_equal(original, copy), f"{alias} must be tied to {name}, but differs")
    return tensors


def export_weights(family: Family, config: ModelConfig, heads: Heads, params: Params) -> Tensors:
    blocks: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for name, place in _places(family, config, heads, params).items():
        tensor = np.asarray(params[name])
        if name in _BY_TOKEN:
            tensor = tensor[: config.vocab_size]
        blocks[place.name][place.part] = tensor.T if place.transposed else tensor
    joined = {name: np.concatenate([parts[n] for n in sorted(parts)]) for name, parts in blocks.items()}
    return {name: np.ascontiguousarray(tensor) for name, tensor in joined.items()}
