"""The operators, a module for each family. A new module here is found by itself."""

import importlib
import pkgutil


def load_families() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
