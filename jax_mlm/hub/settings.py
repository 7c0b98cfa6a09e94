"""A JSON file of a model folder. Each of its keys must be honoured, known to be harmless, or refused by name."""

import json
import re
from typing import Any

from jax_mlm.utils import InputError, require


class Settings:
    """Remembers which keys were asked for, so that `refuse_others` can name those that nothing honours."""

    def __init__(self, file: str, values: Any) -> None:
        require(isinstance(values, dict), f"{file} must hold a JSON object")
        self.file = file
        self.values = values
        self._asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return self.values.get(key, default)

    def typed(self, key: str, kind: Any, default: Any = None) -> Any:
        """The value of `key`, which must be an instance of `kind`. Null counts as absent."""
        value = self.get(key)
        if value is None:
            return default
        if not isinstance(value, kind):
            raise InputError(f"{self.file}: {key}={json.dumps(value)[:100]} has the wrong type")
        return value

    def choice(self, key: str, *supported: Any) -> Any:
        """The value of `key`, which must be one of `supported`. The first of them is its default."""
        value = self.get(key)
        if value is None:
            return supported[0]
        if value not in supported:
            options = " or ".join(json.dumps(option) for option in supported)
            raise InputError(f"{self.file}: {key}={json.dumps(value)[:100]} is not supported, only {options}")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(f"{self.file}: {key}", self.typed(key, dict, {}))

    def refuse_others(self, harmless: str = "") -> None:
        """`harmless` holds patterns, separated by spaces, for keys that change no result. A null is never a setting."""
        others = [key for key, value in self.values.items() if key not in self._asked and value is not None]
        pattern = "|".join(harmless.split())
        unknown = [key for key in others if not re.fullmatch(pattern, key)]
        if unknown:
            raise InputError(
                f"{self.file} sets {', '.join(unknown)}, which jax-mlm does not implement. If that changes no result, "
                "remove it from a copy of the folder"
            )
