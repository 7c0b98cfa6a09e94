"""Importing the modules that register objectives, encoders and model families."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterable

from jax_mlm.utils.errors import InputError, require


def import_submodules(package: str) -> None:
    """Imports every module of one of our packages, so that a new file needs no entry in a list."""
    for module in pkgutil.walk_packages(sys.modules[package].__path__, f"{package}."):
        importlib.import_module(module.name)


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raises an `InputError` with the command that installs an optional extra, unless its modules are there."""
    installed = all(importlib.util.find_spec(module) for module in modules)
    require(installed, f"{feature} needs the extra `{extra}`: pip install 'jax-mlm[{extra}]'")


def check_config_class(cls: type, base: type) -> None:
    """Without its own `@dataclass`, a subclass's fields would be accepted as keys and then ignored."""
    config = getattr(cls, "Config", base)
    if not issubclass(config, base) or "__dataclass_fields__" not in vars(config):
        raise InputError(f"{cls.__name__}.Config must extend {base.__name__}, and have @dataclass(frozen=True)")


def import_plugins(names: Iterable[str]) -> None:
    """Imports the user's modules. As with `python -m`, they may be in the current folder."""
    for name in names:
        valid = all(map(str.isidentifier, name.split("."))) and not name.endswith(".py")
        require(valid, f"plugins: {name!r} is not a module name. For the file ideas/mine.py, write ideas.mine")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        importlib.invalidate_caches()
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise InputError(f"plugins: {name} cannot be imported ({error}). Is its folder in PYTHONPATH?") from error
