"""YAML that keeps what the user typed, and that refuses to grow without bounds."""

from collections import Counter
from typing import Any, NamedTuple

import yaml

from jax_mlm.config.settings import Settings, flattened, with_changes
from jax_mlm.utils import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_VALUES, InputError, require
from jax_mlm.utils.storage import Path, write_bytes


def read_yaml(path: Path) -> Settings:
    """A config file's settings. Dotted keys in it become nested ones."""
    require(path.stat().length <= MAX_YAML_BYTES, f"{path} is past the limit of {MAX_YAML_BYTES:,} bytes for a config")
    try:
        settings = parse_yaml(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(settings, dict), f"{path} must hold keys and values, as the shipped configs do")
    return with_changes({}, dict(flattened(settings)))


def write_yaml(path: Path, settings: Settings) -> None:
    write_bytes(path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())


def parse_yaml(text: str | bytes) -> Any:
    """It raises a `yaml.YAMLError` for text that is not valid, or that is past a limit."""
    return yaml.load(text, _Loader)


def _error(problem: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Size(NamedTuple):
    """The size of a node with its aliases expanded. A few aliases can stand for billions of values."""

    values: int
    depth: int


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = 0
        self._sizes: dict[Any, _Size] = {}  # Of each node that is complete.

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuses a node that is past a limit, before any value is built from it."""
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        too_deep = _error(f"it is nested past the limit of {MAX_YAML_DEPTH} levels", mark)
        self._depth += 1
        if self._depth > MAX_YAML_DEPTH:
            raise too_deep
        node: Any = super().compose_node(parent, index)
        self._depth -= 1

        if not is_alias:
            self._sizes[node] = self._size_of(node)
        elif node not in self._sizes:
            raise _error("an alias refers to a value that holds it", mark)
        if max(self._sizes[node].values, len(self._sizes)) > MAX_YAML_VALUES:
            raise _error(f"it is past the limit of {MAX_YAML_VALUES:,} values, with its aliases expanded", mark)
        if self._sizes[node].depth > MAX_YAML_DEPTH:
            raise too_deep
        if isinstance(parent, yaml.SequenceNode) and node.tag.endswith(":null"):  # In a list, null is a name.
            node.tag = self.DEFAULT_SCALAR_TAG
        return node

    def _size_of(self, node: Any) -> _Size:
        children = []
        if node.id == "sequence":
            children = node.value
        elif node.id == "mapping":
            children = [child for pair in node.value for child in pair]
        sizes = [self._sizes[child] for child in children]
        return _Size(1 + sum(size.values for size in sizes), 1 + max((size.depth for size in sizes), default=0))

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """YAML reads 12:30 as 750, and `no` as false. Here such a value stays text until its key's type is known."""
        if node.id != "scalar" or node.tag.endswith((":null", ":str")):
            return super().construct_object(node, deep)
        try:
            value = super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError):  # Such as the date 2024-13-45.
            return node.value
        reads_as_typed = isinstance(value, int | float) and str(value).lower() == node.value
        return value if reads_as_typed else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Refuses a repeated key, of which YAML would silently keep the last."""
        keys = [key for key, _ in node.value if key.id == "scalar"]
        counts = Counter(key.value for key in keys)
        for key in keys:
            if counts[key.value] > 1:
                raise _error(f"the key {key.value!r} is repeated", key.start_mark)
        return super().construct_mapping(node, deep)
