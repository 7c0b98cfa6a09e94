"""Makes up for what an index of format 1 lacks. The rest of the package sees only the current format.

Format 1 has other terms, and it does not say whether the model can read the passages. Both are found again from the
passages that it stores. Its manifest has no read options and no prefixes, so those keep their defaults.
"""

import tempfile
from collections.abc import Sequence

from jax_mlm.search.parts import Manifest, Part, keyword_arrays, sampled_texts, write_arrays
from jax_mlm.search.reading import Literacy
from jax_mlm.utils.privacy import are_private, make_private
from jax_mlm.utils.storage import Path


def keyword_parts(folder: Path, manifest: Manifest, parts: Sequence[Part]) -> Sequence[Part]:
    """For each of the `parts` of the index in `folder`, the file that holds its current terms."""
    if manifest.format > 1:
        return parts
    return [_rebuilt_keywords(folder / "parts" / name, manifest.language) for name in manifest.parts]


def unread_language(manifest: Manifest, parts: Sequence[Part], literacy: Literacy) -> str | None:
    """The passages' language, if the model cannot read it."""
    if manifest.format > 1:
        return manifest.unread_language
    return literacy.unread_language(sampled_texts(parts))


def _rebuilt_keywords(path: Path, language: str) -> Part:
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
            # The part is mapped into memory, so it outlives its file.
            return Part(Path(scratch) / kept.name)
    if are_private([path], kept):
        make_private(kept)
    return Part(kept)
