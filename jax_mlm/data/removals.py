"""The record of what cleaning removed, in the form that completion markers, manifests and `prepare` hold."""

from collections.abc import Iterable
from typing import Any

EXAMPLES = 3  # So many removed documents are shown for each stage.
EXAMPLE_CHARACTERS = 160
# For each stage: the number of `documents` that it removed, and `examples`, each with a `reason` and its first `text`.
Removals = dict[str, dict[str, Any]]


def count_removal(removals: Removals, stage: str, reason: str, text: str) -> None:
    _add(removals, stage, 1, [{"reason": reason, "text": text[:EXAMPLE_CHARACTERS]}])


def merged_removals(all_removals: Iterable[Removals]) -> Removals:
    merged: Removals = {}
    for removals in all_removals:
        for stage, entry in removals.items():
            _add(merged, stage, entry["documents"], entry["examples"])
    return merged


def _add(removals: Removals, stage: str, documents: int, examples: list[dict[str, str]]) -> None:
    entry = removals.setdefault(stage, {"documents": 0, "examples": []})
    entry["documents"] += documents
    entry["examples"] += [example for example in examples if example not in entry["examples"]]
    del entry["examples"][EXAMPLES:]
