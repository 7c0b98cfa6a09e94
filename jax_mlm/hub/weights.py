"""Converts weights by a family's tables. A weight that is unknown, missing or of the wrong shape is an error."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from jax_mlm.hub.families.base import Family
from jax_mlm.models import Heads, ModelConfig, Params
from jax_mlm.utils import require

Tensors = dict[str, np.ndarray]
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_BY_TOKEN = ("embeddings.tokens", "token_head.bias", "output")  # Padded to `padded_vocab` on our side.


class Place(NamedTuple):
    """Where one of our parameters is in their weights: it is block `part` of the `parts` in the tensor `name`."""

    name: str
    part: int
    parts: int
    transposed: bool


def _places(family: Family, config: ModelConfig, heads: Heads, ours: Params) -> dict[str, Place]:
    trunk = f"{family.trunk}." if family.trunk and heads != Heads() else ""
    table = {our: trunk + their for our, their in family.body.items()} | family.tokens | family.detector
    if heads.classifier:
        table |= family.sequence if heads.classifier.pooling else family.tagger
    places = {}
    for name in ours:
        layer = re.findall(r"\.(\d+)\.", name)
        pattern = re.sub(r"\.\d+\.", ".{}.", name)
        module, _, leaf = (pattern, "", "") if pattern in table else pattern.rpartition(".")
        theirs, _, block = family.weight_name(config, table[module].format(*layer)).partition("#")
        part, parts = map(int, (block or "0/1").split("/"))
        places[name] = Place(f"{theirs}.{_LEAVES[leaf]}" if leaf else theirs, part, parts, leaf == "kernel")
    return places


def plain_names(family: Family, tensors: Tensors) -> Tensors:
    """Removes the trunk's prefix, which only models with a head have, and updates the old names of norms."""
    names = [re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", _plain(family, name))) for name in tensors]
    return dict(zip(names, tensors.values(), strict=True))


def _plain(family: Family, name: str) -> str:
    return name.removeprefix(f"{family.trunk}.")


def import_weights(family: Family, config: ModelConfig, heads: Heads, shapes: Params, tensors: Tensors) -> Params:
    """Converts their tensors to our parameters. The tensors must have gone through `plain_names`."""
    places = {our: p._replace(name=_plain(family, p.name)) for our, p in _places(family, config, heads, shapes).items()}
    wanted, tensors = {place.name for place in places.values()}, dict(tensors)
    for alias, name in family.tied.items():
        if alias in wanted:  # transformers 5 may leave T5's own output matrix tied.
            tensors |= {alias: tensors[name]} if alias not in tensors and name in tensors else {}
        elif alias in tensors:
            copy = tensors.pop(alias)
            original = tensors.setdefault(name, copy)
            require(np.array_equal(original, copy), f"{alias} must be tied to {name}, but differs")
    missing = sorted(wanted - tensors.keys())
    require(not missing, f"{len(missing)} weight(s) are missing, or are not floats: {', '.join(missing[:5])}")
    unknown = sorted(name for name in tensors.keys() - wanted if not re.fullmatch(family.unused, name))
    require(not unknown, f"{len(unknown)} weight(s) are unknown: {', '.join(unknown[:5])}")

    params = {}
    for our, place in places.items():
        shape = shapes[our].shape[::-1] if place.transposed else shapes[our].shape
        rows = config.vocab_size if our in _BY_TOKEN else shape[0]
        expected, tensor = (rows * place.parts, *shape[1:]), tensors[place.name]
        require(tensor.shape == expected, f"{place.name} has shape {tensor.shape}, but the config needs {expected}")
        tensor = tensor[place.part * rows : (place.part + 1) * rows]
        tensor = np.pad(tensor, [(0, shape[0] - rows)] + [(0, 0)] * (tensor.ndim - 1))
        params[our] = np.ascontiguousarray(tensor.T if place.transposed else tensor)
    return params


def export_weights(family: Family, config: ModelConfig, heads: Heads, params: Params) -> Tensors:
    blocks: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for our, place in _places(family, config, heads, params).items():
        tensor = np.asarray(params[our])[: config.vocab_size if our in _BY_TOKEN else None]
        blocks[place.name][place.part] = tensor.T if place.transposed else tensor
    joined = {name: np.concatenate([parts[n] for n in sorted(parts)]) for name, parts in blocks.items()}
    return {name: np.ascontiguousarray(tensor) for name, tensor in joined.items()}
