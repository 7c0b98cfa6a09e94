"""Installs this project into a Colab runtime, with the build of jax that suits it. The notebook runs this first."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
# Later versions of jax need a newer NumPy than Colab has, and replacing NumPy would cost a restart.
JAX_VERSION = "0.10.2"
# The modules that Colab may have loaded before the install, and their packages.
PACKAGE_OF_MODULE = {
    "flax": "flax",
    "google.protobuf": "protobuf",
    "jax": "jax",
    "jaxlib": "jaxlib",
    "matplotlib": "matplotlib",
    "ml_dtypes": "ml-dtypes",
    "numpy": "numpy",
    "pyarrow": "pyarrow",
    "scipy": "scipy",
}


def installed_versions():
    """Each installed package's version. Of two copies, Python imports the first."""
    importlib.invalidate_caches()
    versions = {}
    for package in importlib.metadata.distributions():
        if package.name:
            versions.setdefault(package.name.lower().replace("_", "-"), package.version)
    return versions


def pip(*arguments):
    result = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(result.stderr)


def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi"], capture_output=True).returncode == 0


def jax_extra(installed):
    """The extra of jax that this runtime's accelerator needs, or None on a CPU."""
    if "libtpu" in installed:
        return "tpu"
    if not has_gpu():
        return None
    return "cuda13" if "jax-cuda13-plugin" in installed else "cuda12"


def install():
    installed = installed_versions()
    extra = jax_extra(installed)
    print(f"Installing for {extra or 'the CPU'}.")
    jax = f"jax[{extra}]" if extra else "jax"
    constraints = str(PROJECT / "constraints.txt")
    pip("install", "--quiet", "--constraint", constraints, f"{PROJECT}[search,documents]", f"{jax}=={JAX_VERSION}")

    # Colab's CPU runtime has the CUDA plugin too, and the new jax cannot load the old plugin.
    old_plugins = [name for name in installed if name.startswith("jax-cuda") and f"-{extra}-" not in name]
    if old_plugins:
        pip("uninstall", "--yes", *old_plugins)


def ask_for_a_restart_if_needed():
    """Python cannot replace a library that it has already loaded."""
    installed = installed_versions()
    replaced = [
        package
        for module, package in PACKAGE_OF_MODULE.items()
        if module in sys.modules and sys.modules[module].__version__ != installed[package]
    ]
    if replaced:
        sys.exit(f"The install replaced {', '.join(replaced)}. Choose Runtime > Restart session and run all.")


if __name__ == "__main__":
    install()
    ask_for_a_restart_if_needed()
