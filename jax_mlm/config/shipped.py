"""The configs that come with the package. The command line's help lists them, so this imports nothing heavy."""

from pathlib import Path


def shipped_configs() -> dict[str, Path]:
    """Each config's file, by its name."""
    package = Path(__file__).parent.parent
    folder = package / "configs"
    if not folder.exists():  # In a clone, they lie beside the package.
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
