"""Importing the user's own code, where a config names it as `module:name`."""

import importlib
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from quantline.config.user_code import Sources, sources_of
from quantline.errors import QuantlineError
from quantline.files import digest, file_digest, shown

_IMPORTED: set[str] = set()  # the entries of `sys.modules` that came from a config's folder


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*", text) is not None


def load_object(reference: str, folder: Path) -> object:
    """Import `module:name` from `folder` if it is there, and else from the Python path."""
    module_name, _, name = reference.partition(":")
    try:
        with _importing_from(folder):
            return getattr(_import(module_name, folder), name)
    except Exception as error:  # the user's code may raise anything
        raise QuantlineError(
            f"Cannot load {reference}: {type(error).__name__}: {error}. Put a working "
            f"{module_name}.py that defines {name} in {shown(folder)}, or on the Python path."
        ) from error


def forget_modules() -> None:
    """Have the user's modules imported anew, since they may have been edited after the last run."""
    while _IMPORTED:
        sys.modules.pop(_IMPORTED.pop(), None)
    importlib.invalidate_caches()


def files_digest(reference: str, folder: Path) -> str:
    """Hash the files in `folder` that the code of `module:name` is known to consist of."""
    return _hashed(sources_of(reference.partition(":")[0], folder))


def source_digest(reference: str, folder: Path) -> str:
    """Hash all that `module:name` depends on. If that is unknown, no two results are equal."""
    module_name = reference.partition(":")[0]
    sources, is_private = sources_of(module_name, folder), _file(module_name, folder).is_file()
    # What the calling program has imported itself may be older than its file.
    shared = sources.files.keys() - {module_name} if is_private else sources.files.keys()
    foreign = (shared - _IMPORTED) & sys.modules.keys()
    return _hashed(sources) if sources.are_all and not foreign else secrets.token_hex()


def _hashed(sources: Sources) -> str:
    return digest({name: file_digest(path) for name, path in sources.files.items()})


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    before, wrote_no_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))  # for what the module itself imports
    sys.dont_write_bytecode = True  # Python misses an edit in the same second that keeps the size
    try:
        yield
    finally:
        _IMPORTED.update(name for name in set(sys.modules) - before if _lies_in(name, folder))
        sys.dont_write_bytecode = wrote_no_bytecode
        sys.path.remove(str(folder))


def _lies_in(name: str, folder: Path) -> bool:
    """Tell whether it was found in `folder` itself, and not in an environment under it."""
    fields, top = getattr(sys.modules[name], "__dict__", {}), folder / name.partition(".")[0]
    places = [fields["__file__"]] if fields.get("__file__") else fields.get("__path__", ())
    return any(Path(place).with_suffix("").is_relative_to(top) for place in places)


def _file(module_name: str, folder: Path) -> Path:
    return folder.joinpath(*module_name.split(".")).with_suffix(".py")


def _import(module_name: str, folder: Path) -> ModuleType:
    if not (path := _file(module_name, folder)).is_file():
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
        _IMPORTED.add(private_name)
    return sys.modules[private_name]
