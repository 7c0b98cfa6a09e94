"""The encoder and its classifier as an ONNX graph, for any batch size and length.

The graph is written here and not traced, because jax2onnx needs an older Orbax than we do. It mirrors `models/`, for
the architectures that can be exported, and every export is compared with the model itself.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from jax_mlm.models import (
    KEPT_IN_TRAINING,
    MEAN_GAIN,
    NORMED_MEAN,
    ClassifierConfig,
    Pretrained,
    disentangled_rows,
    relative_bias,
)

OPSET = 17  # The first with LayerNormalization.
IR_VERSION = 8
MASKED_SCORE = np.float32(-1e30)  # The score of a key that a query may not see.
Value = str  # The name of a value in the graph.


class Graph:
    """Collects nodes. `graph.Add(x, y)` adds one and returns its output. An array or a number becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Value, TensorProto] = {}

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return partial(self._node, operator)

    def _node(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> Value:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output or name], name, **attributes))
        return output or name

    def constant(self, value: Any, name: str | None = None) -> Value:
        name = name or f"constant_{len(self.constants)}"
        if name not in self.constants:
            array = np.asarray(value)
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
            self.constants[name] = numpy_helper.from_array(array, name)
        return name


class EncoderGraph:
    """Inputs are `[batch, length]` integers, padded on the right. The output is hidden states, or a head's logits."""

    def __init__(self, model: Pretrained) -> None:
        self.model = model
        self.config = model.config
        g = self.g = Graph()
        self.real = g.Cast("attention_mask", to=TensorProto.FLOAT)  # `[batch, length]`: 1 for a token, 0 for padding.
        self.positions = g.Range(0, g.Gather(g.Shape("input_ids"), 1), 1)
        self.offsets = g.Sub(self.positions, g.Unsqueeze(self.positions, [1]))  # Key minus query, `[length, length]`.
        self._biases: dict[int | None, Value] = {}  # By the window's radius, so that layers share them.

    def build(self) -> onnx.ModelProto:
        head = self.model.heads.classifier
        hidden = self._encoder()
        axes = ["batch_size", "sequence_length"]
        shape: list[str | int]
        if head is None:
            results = {"last_hidden_state": hidden}
            shape = [*axes, self.config.width]
        elif head.finds_answers:
            logits = self._classifier(head, hidden)
            results = {f"{end}_logits": self.g.Gather(logits, number, axis=2) for number, end in enumerate(head.labels)}
            shape = [*axes]
        else:
            results = {"logits": self._classifier(head, hidden)}
            shape = ["batch_size", len(head.labels)] if head.pooling else [*axes, len(head.labels)]

        # This is the order in which transformers' models take their inputs.
        names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in self.model.input_names]
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, axes) for name in names]
        output_names = [self.g.Identity(value, output=name) for name, value in results.items()]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in output_names]
        graph = helper.make_graph(self.g.nodes, "encoder", inputs, outputs, list(self.g.constants.values()))
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="jax-mlm")

    def _encoder(self) -> Value:
        config = self.config
        x = self._embeddings()
        if config.table_width != config.width:
            x = self._linear("encoder.projection", x)
        for number in range(config.layers):
            layer_input = x
            x = self._branch(f"encoder.layers.{number}.attention", partial(self._attention, number), x)
            x = self._branch(f"encoder.layers.{number}.mlp", self._mlp, x)
            if number == 0 and config.convolution:
                x = self._convolution(layer_input, x)
        return self._norm("encoder.final_norm", x)

    def _weight(self, name: str) -> Value:
        return self.g.constant(self.model.params[name], name)

    def _linear(self, name: str, x: Value) -> Value:
        x = self.g.MatMul(x, self._weight(f"{name}.kernel"))
        return self.g.Add(x, self._weight(f"{name}.bias")) if f"{name}.bias" in self.model.params else x

    def _norm(self, name: str, x: Value) -> Value:
        """`x` itself, if the model has no such norm."""
        weights = [self._weight(key) for key in (f"{name}.scale", f"{name}.bias") if key in self.model.params]
        return self.g.LayerNormalization(x, *weights, epsilon=self.config.norm_eps) if weights else x

    def _activated(self, name: str, x: Value) -> Value:
        g = self.g
        if name == "gelu":  # In this form, ONNX Runtime fuses it.
            return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)
        if name == "gelu_tanh":
            inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
            return g.Mul(g.Mul(x, g.Add(g.Tanh(inner), 1.0)), 0.5)
        if name == "silu":
            return g.Mul(x, g.Sigmoid(x))
        return {"relu": g.Relu, "tanh": g.Tanh}[name](x)

    def _embeddings(self) -> Value:
        g = self.g
        config = self.config
        x = g.Gather(self._weight("embeddings.tokens"), "input_ids")
        if config.dropped_token is not None:
            is_kept = g.Cast(g.Not(g.Equal("input_ids", config.dropped_token)), to=TensorProto.FLOAT)
            kept = g.Max(g.ReduceSum(g.Mul(is_kept, self.real), [1]), 1.0)
            factor = g.Div(g.Mul(g.ReduceSum(self.real, [1]), KEPT_IN_TRAINING), kept)
            x = g.Mul(x, g.Unsqueeze(g.Mul(is_kept, factor), [2]))
        if config.has_position_table:
            x = g.Add(x, g.Gather(self._weight("embeddings.positions"), g.Add(self.positions, config.position_offset)))
        if config.token_types:
            types = "token_type_ids" if "token_type_ids" in self.model.input_names else 0
            x = g.Add(x, g.Gather(self._weight("embeddings.types"), types))
        return self._norm("embeddings.norm", x)

    def _branch(self, name: str, function: Callable[[str, Value], Value], x: Value) -> Value:
        if self.config.norm_placement == "pre":
            return self.g.Add(x, function(name, self._norm(f"{name}_norm", x)))
        return self._norm(f"{name}_norm", self.g.Add(x, function(name, x)))

    def _mlp(self, name: str, x: Value) -> Value:
        up = self._linear(f"{name}.up", x)
        if self.config.gated_mlp:
            gate = self._activated(self.config.activation, self._linear(f"{name}.gate", x))
            inner = self.g.Mul(gate, up)
        else:
            inner = self._activated(self.config.activation, up)
        return self._linear(f"{name}.down", inner)

    def _by_head(self, name: str, x: Value) -> Value:
        """The linear layer `name` on `x`, as `[batch, heads, length, size]`. In a Reshape, 0 keeps an axis's size."""
        split = self.g.Reshape(self._linear(name, x), [0, 0, self.config.heads, self.config.head_width])
        return self.g.Transpose(split, perm=[0, 2, 1, 3])

    def _products(self, a: Value, b: Value) -> Value:
        return self.g.MatMul(a, self.g.Transpose(b, perm=[0, 1, 3, 2]))

    def _attention(self, number: int, name: str, x: Value) -> Value:
        g = self.g
        config = self.config
        q, k, v = (self._by_head(f"{name}.{part}", x) for part in ("query", "key", "value"))
        if config.positions == "rotary":
            q, k = self._rotated(config.base_of(number), q, k)
        scores = self._products(q, k)
        terms = 1
        if config.positions == "disentangled":
            scores = g.Add(scores, self._disentangled(name, q, k, g.Shape(scores)))
            terms = 3  # Content with content, content with position, and position with content.
        scores = g.Mul(scores, (terms * config.head_width) ** -0.5)
        scores = g.Add(scores, self._bias(config.radius(number)))
        mixed = g.MatMul(g.Softmax(scores, axis=-1), v)
        joined_heads = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        return self._linear(f"{name}.output", joined_heads)

    def _rotated(self, base: float, *values: Value) -> list[Value]:
        g = self.g
        size = self.config.head_width
        half = size // 2
        positions = g.Unsqueeze(g.Cast(self.positions, to=TensorProto.FLOAT), [1])
        angles = g.Mul(positions, np.tile(self.config.frequencies(base), 2))
        cos = g.Cos(angles)
        signed_sin = g.Mul(g.Sin(angles), np.repeat([-1.0, 1.0], half))
        swapped = [g.Concat(g.Slice(x, [half], [size], [3]), g.Slice(x, [0], [half], [3]), axis=3) for x in values]
        return [g.Add(g.Mul(x, cos), g.Mul(other, signed_sin)) for x, other in zip(values, swapped, strict=True)]

    def _by_offset(self, table: Callable[[np.ndarray], Any]) -> Value:
        """`[length, length, ...]`, from a function of the offset that is constant past the largest distance."""
        farthest = 2 * self.config.relative_max_distance
        index = self.g.Add(self.g.Clip(self.offsets, -farthest, farthest), farthest)
        return self.g.Gather(table(np.arange(-farthest, farthest + 1)), index)

    def _bias(self, radius: int | None) -> Value:
        """What is added to the scores: the padding mask, a window, and any relative bias."""
        g = self.g
        config = self.config
        if radius not in self._biases:
            bias = g.Unsqueeze(g.Mul(g.Sub(1.0, self.real), MASKED_SCORE), [1, 2])
            if radius is not None:
                outside_window = g.Greater(g.Abs(self.offsets), radius)
                bias = g.Add(bias, g.Where(outside_window, MASKED_SCORE, 0.0))
            if config.positions == "relative":
                table = self._by_offset(self._relative_bias)
                bias = g.Add(bias, g.Transpose(table, perm=[2, 0, 1]))
            self._biases[radius] = bias
        return self._biases[radius]

    def _relative_bias(self, offsets: Any) -> Any:
        """`[offsets, heads]`."""
        table = self.model.params["encoder.relative_bias"]
        return relative_bias(table, offsets[None], self.config.relative_max_distance, causal=False)[:, 0].T

    def _disentangled(self, name: str, q: Value, k: Value, shape: Value) -> Value:
        g = self.g
        config = self.config
        states = g.Unsqueeze(self._norm("encoder.relative_norm", self._weight("encoder.relative_states")), [0])
        rows = self._by_offset(lambda x: disentangled_rows(x, config.relative_buckets, config.relative_max_distance))
        queries, keys = (self._by_head(f"{name}.{part}", states) for part in ("query", "key"))
        by_query = g.GatherElements(self._products(q, keys), g.Expand(rows, shape), axis=3)
        by_key = g.GatherElements(self._products(queries, k), g.Expand(rows, shape), axis=2)
        return g.Add(by_query, by_key)

    def _convolution(self, before: Value, after: Value) -> Value:
        g = self.g
        name = "encoder.convolution"
        margin = self.config.convolution // 2
        x = g.Transpose(g.Mul(before, g.Unsqueeze(self.real, [2])), perm=[0, 2, 1])
        x = g.Conv(x, self._weight(f"{name}.filter"), self._weight(f"{name}.bias"), pads=[margin, margin])
        mixed = self._activated(self.config.activation, g.Transpose(x, perm=[0, 2, 1]))
        return self._norm(f"{name}.norm", g.Add(after, mixed))

    def _pooled(self, pooling: str, x: Value) -> Value:
        g = self.g
        if pooling == "first":
            return g.Gather(x, 0, axis=1)
        if pooling == NORMED_MEAN:
            mixed = g.Add(self._pooled("first", x), g.Mul(self._pooled("mean", x), float(MEAN_GAIN)))
            return g.LayerNormalization(mixed, np.ones(self.config.width))
        total = g.ReduceSum(g.Mul(x, g.Unsqueeze(self.real, [2])), [1], keepdims=0)
        return g.Div(total, g.ReduceSum(self.real, [1]))

    def _classifier(self, head: ClassifierConfig, x: Value) -> Value:
        if head.pooling:
            x = self._pooled(head.pooling, x)
        if head.activation:
            x = self._activated(head.activation, self._linear("classifier.dense", x))
        return self._linear("classifier.output", self._norm("classifier.norm", x))
