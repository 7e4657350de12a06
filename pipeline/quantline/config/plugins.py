"""Importing the user's own code, where a config names it as `module:name`."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

from quantline.errors import QuantlineError
from quantline.files import digest, file_digest, shown


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*", text) is not None


def load_object(reference: str, folder: Path) -> object:
    """Import `module:name` from `folder` if it is there, and else from the Python path."""
    module_name, _, name = reference.partition(":")
    sys.path.insert(0, str(folder))  # for what the module itself imports
    try:
        return getattr(_import(module_name, folder), name)
    except Exception as error:  # the user's code may raise anything
        raise QuantlineError(
            f"Cannot load {reference}: {type(error).__name__}: {error}. Put a working "
            f"{module_name}.py that defines {name} in {shown(folder)}, or on the Python path."
        ) from error
    finally:
        sys.path.remove(str(folder))


def source_digest(reference: str, folder: Path) -> str:
    """Hash the source file of `module:name`, so that an edit renews cached results."""
    loaded = load_object(reference, folder)
    source = getattr(sys.modules.get(getattr(loaded, "__module__", "")), "__file__", None)
    return file_digest(Path(source)) if source else ""


def _import(module_name: str, folder: Path) -> ModuleType:
    path = folder.joinpath(*module_name.split(".")).with_suffix(".py")
    if not path.is_file():
        return importlib.import_module(module_name)
    # Named by content, so that neither an edit nor another config's module is taken for it.
    private_name = f"{module_name}_{digest(path, file_digest(path))[:12]}".replace(".", "_")
    if private_name not in sys.modules:
        module = sys.modules[private_name] = ModuleType(private_name)
        module.__file__ = str(path)
        try:
            exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[private_name]
            raise
    return sys.modules[private_name]
