"""Forge's spellings of compile targets and options."""

import json
import shlex
from collections.abc import Iterator, Mapping

from quantline.errors import QuantlineError

_IGNORED = {
    "host": "the artefact is built for `arch`",
    "set_float16": "precision is decided by the graph",
    "set_channel_layout": "each back end picks its own layout",
    "export_relay": "there is no Relay graph",
    "export_metadata": "manifest.json is always written",
    "uuid": "artefacts carry no identifier",
}


def parse_target(target: str | Mapping[str, object]) -> tuple[str, str | None, list[str]]:
    """Return the name, architecture and warnings of `cuda -arch=sm_86`, a dict or its JSON."""
    try:
        if isinstance(target, str) and target.lstrip().startswith("{"):
            target = dict(json.loads(target))
        if isinstance(target, str):
            is_table = target.lower().endswith((".yaml", ".yml"))
            kind, *flags = [target] if is_table else shlex.split(target)
            pairs = (flag.lstrip("-").partition("=") for flag in flags)
            target = {"kind": kind} | {key: value for key, _, value in pairs}
        options = dict(target)
        kind = str(options.pop("kind"))
    except (ValueError, KeyError, TypeError) as error:
        raise QuantlineError(
            f"{target!r} is no target. Give a name such as 'cuda', or {{'kind': 'cuda', "
            "'arch': 'sm_86'}."
        ) from error
    arch = options.pop("arch", None) or str(options.pop("mtriple", "")).partition("-")[0]
    warnings = [f"No effect in the target: {', '.join(options)}."] if options else []
    return kind, str(arch) if arch else None, warnings


def ignored_options(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if name == "encrypt_password":
            if value:  # going on would leave the model readable, though a password was given
                raise QuantlineError("Artefacts cannot be encrypted. Remove encrypt_password.")
        elif name not in _IGNORED:
            raise TypeError(f"compile() got an unexpected keyword argument {name!r}")
        elif value:
            yield f"{name}: no effect, as {_IGNORED[name]}."
