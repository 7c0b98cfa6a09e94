"""Lets transformers compute a classifier that reads the mean of the tokens.

The classifiers of BERT and its relatives read only the first token. So the export gets one more layer, which attends
equally to all tokens and does nothing else. The first token then holds `NORMED_MEAN`.
"""

from dataclasses import replace

import numpy as np

from jax_mlm.models import MEAN_GAIN, NORMED_MEAN, Params, Pretrained, without


def with_pooling_layer(model: Pretrained) -> Pretrained:
    """A model with the same outputs, whose classifier does not pool by `NORMED_MEAN`."""
    head = model.heads.classifier
    if head is None or head.pooling != NORMED_MEAN:
        return model
    layers = model.config.layers
    params = model.params | _pooling_layer(model, number=layers)
    return _changed(model, layers + 1, "first", params)


def without_pooling_layer(model: Pretrained) -> Pretrained:
    """The inverse. A pooling layer that has been trained since the export is an ordinary layer, and stays."""
    head = model.heads.classifier
    last = model.config.layers - 1
    if head is None or head.pooling != "first" or last == 0:
        return model
    untrained = _pooling_layer(model, number=last)
    if not all(np.array_equal(model.params[name], value) for name, value in untrained.items()):
        return model
    return _changed(model, last, NORMED_MEAN, without(model.params, f"encoder.layers.{last}"))


def _pooling_layer(model: Pretrained, number: int) -> Params:
    """Queries and keys of 0 give every token the same weight, and an MLP of 0 adds nothing."""
    config = model.config
    first_layer = "encoder.layers.0."
    layer = {
        name.removeprefix(first_layer): np.zeros_like(value)
        for name, value in model.params.items()
        if name.startswith(first_layer)
    }
    identity = np.eye(config.width, dtype=np.float32)
    ones = np.ones(config.width, np.float32)
    layer["attention.value.kernel"] = identity
    layer["attention.output.kernel"] = MEAN_GAIN * identity
    layer["attention_norm.scale"] = ones
    layer["mlp_norm.scale"] = ones * (1 + config.norm_eps) ** 0.5  # It undoes what the second norm's epsilon takes.
    return {f"encoder.layers.{number}.{name}": value for name, value in layer.items()}


def _changed(model: Pretrained, layers: int, pooling: str, params: Params) -> Pretrained:
    assert model.heads.classifier
    heads = replace(model.heads, classifier=replace(model.heads.classifier, pooling=pooling))
    return replace(model, config=replace(model.config, layers=layers), heads=heads, params=params)
