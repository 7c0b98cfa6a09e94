"""The record of what cleaning removed, in the form that receipts, manifests and `prepare` hold."""

from collections.abc import Iterable
from typing import Any

EXAMPLES, EXAMPLE_CHARACTERS = 3, 160
# For each stage: the number of `documents` that it removed, and `examples`, each with a `reason` and its first `text`.
Removals = dict[str, dict[str, Any]]


def count_removal(removals: Removals, stage: str, reason: str, text: str) -> None:
    _add(removals, stage, 1, [{"reason": reason, "text": text[:EXAMPLE_CHARACTERS]}])


def merged_removals(each: Iterable[Removals]) -> Removals:
    whole: Removals = {}
    for removals in each:
        for stage, own in removals.items():
            _add(whole, stage, own["documents"], own["examples"])
    return whole


def _add(removals: Removals, stage: str, documents: int, examples: list[dict[str, str]]) -> None:
    own = removals.setdefault(stage, {"documents": 0, "examples": []})
    own["documents"] += documents
    own["examples"] += [example for example in examples if example not in own["examples"]]
    del own["examples"][EXAMPLES:]
