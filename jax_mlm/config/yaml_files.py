"""YAML that keeps what the user typed, and that refuses to grow without bounds."""

from collections import Counter
from itertools import chain
from typing import Any

import yaml

from jax_mlm.utils import MAX_YAML_DEPTH, MAX_YAML_VALUES


def parse_yaml(text: str | bytes) -> Any:
    """It raises a `yaml.YAMLError` for text that is not valid, or that is past a limit."""
    return yaml.load(text, _Loader)


def _refuse(problem: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """YAML reads 12:30 as 750, and `no` as false. Here such a value stays text until its key's type is known."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth, self._sizes = 0, dict[Any, tuple[int, int]]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measures each node with its aliases expanded, since a few of them can stand for billions of values."""
        mark, is_alias, self._depth = self.peek_event().start_mark, self.check_event(yaml.AliasEvent), self._depth + 1
        too_deep = _refuse(f"it is nested past the limit of {MAX_YAML_DEPTH} levels", mark)
        if self._depth > MAX_YAML_DEPTH:
            raise too_deep
        node: Any = super().compose_node(parent, index)
        if is_alias and node not in self._sizes:
            raise _refuse("an alias refers to a value that holds it", mark)
        if not is_alias:
            items = [] if node.id == "scalar" else node.value if node.id == "sequence" else chain(*node.value)
            sizes = [(0, 0), *map(self._sizes.__getitem__, items)]
            self._sizes[node] = 1 + sum(size for size, _ in sizes), 1 + max(depth for _, depth in sizes)
        if max(self._sizes[node][0], len(self._sizes)) > MAX_YAML_VALUES:
            raise _refuse(f"it is past the limit of {MAX_YAML_VALUES:,} values, with its aliases expanded", mark)
        if self._sizes[node][1] > MAX_YAML_DEPTH:
            raise too_deep
        if isinstance(parent, yaml.SequenceNode) and node.tag.endswith(":null"):  # In a list, null is a name.
            node.tag = self.DEFAULT_SCALAR_TAG
        self._depth -= 1
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.id != "scalar" or node.tag.endswith((":null", ":str")):
            return super().construct_object(node, deep)
        try:
            value = super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError):  # Such as the date 2024-13-45.
            return node.value
        return value if isinstance(value, int | float) and str(value).lower() == node.value else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Refuses a repeated key, of which YAML would silently keep the last."""
        keys = [key for key, _ in node.value if key.id == "scalar"]
        counts = Counter(key.value for key in keys)
        for key in (key for key in keys if counts[key.value] > 1):
            raise _refuse(f"the key {key.value!r} is repeated", key.start_mark)
        return super().construct_mapping(node, deep)
