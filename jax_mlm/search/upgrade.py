"""Opens an index of format 1. Its terms are not today's, so they are made again from the passages that it stores."""

import tempfile

from jax_mlm.search.parts import Part, keyword_arrays, write_arrays
from jax_mlm.utils.privacy import are_private, make_private
from jax_mlm.utils.storage import Path


def current_keywords(path: Path, language: str) -> Part:
    """The keywords of the part at `path`. They are kept beside it, until the next update of the index."""
    kept = path.with_suffix(".keywords")
    if kept.exists():
        return Part(kept)
    arrays = keyword_arrays(Part(path).texts(), language)
    try:
        write_arrays(kept, arrays)
    except OSError:  # The index may belong to someone else.
        with tempfile.TemporaryDirectory() as scratch:
            write_arrays(Path(scratch) / kept.name, arrays)
            return Part(Path(scratch) / kept.name)
    if are_private([path], kept):
        make_private(kept)
    return Part(kept)
