"""Every public name, pinned. After adding one, run `python tests/surface/test_surface.py`."""

import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel

import quantline
from quantline import io_quant, transformers
from quantline.cli import app
from quantline.config.schema import SECTIONS
from quantline.metrics.similarity.folders import Comparison
from quantline.tools import NAMES

SNAPSHOT = Path(__file__).parents[1] / "data" / "surface.txt"


def flags(title, command):
    yield title
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        names = [*parameter.opts, *parameter.secondary_opts]
        line = ", ".join(names) if is_option else parameter.metavar
        line += " (required)" * parameter.required + " (repeatable)" * parameter.multiple
        has_default = parameter.default is not None and parameter.default is not False
        yield f"  {line}" + f" = {parameter.default!r}" * has_default


def commands():
    group = typer.main.get_command(app)
    yield from flags("quantline", group)
    for name, command in sorted(group.commands.items()):
        yield from flags(f"quantline {name}", command)
    for name in sorted(NAMES):
        tool = typer.Typer(add_completion=False)
        tool.command()(import_module(f"quantline.tools.{name}").command)
        yield from flags(f"quantline tools {name}", typer.main.get_command(tool))


def signature(function):
    """Without annotations, whose text differs between versions of Python and numpy."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def our_classes(annotation):
    if isinstance(annotation, type) and annotation.__module__.startswith("quantline"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from our_classes(argument)


def fields(kind):
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return typing.get_type_hints(kind)


def members(kind):
    yield f"class {kind.__name__}"
    if fields(kind):
        yield f"  {', '.join(fields(kind))}"
    if issubclass(kind, BaseModel):
        return  # only the fields of its file are public
    for name, member in sorted(vars(kind).items()):
        if name == "__call__" or not name.startswith("_"):
            if inspect.isfunction(member):
                yield f"  {name}{signature(member)}"
            elif isinstance(member, property):
                yield f"  {name}"


def python():
    modules = (quantline, io_quant, transformers)
    named = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    for tool in sorted(NAMES):
        named[f"quantline.tools.{tool}.{tool}"] = getattr(
            import_module(f"quantline.tools.{tool}"), tool
        )
    classes = []
    for name, item in named.items():
        is_function = inspect.isfunction(item)
        is_step = not is_function and transformers.Transformer in item.__mro__[1:]
        yield name + (signature(item) if is_function or is_step else "")
        if is_function:
            returned = typing.get_type_hints(item, localns={"Comparison": Comparison})["return"]
            classes += our_classes(returned)
        elif not is_step:
            classes.append(item)
    seen = set()
    for kind in classes:  # it grows, by the classes of each one's fields
        if kind not in seen:
            seen.add(kind)
            classes += [inner for hint in fields(kind).values() for inner in our_classes(hint)]
    for kind in sorted(seen, key=lambda kind: (kind.__name__, list(fields(kind)))):
        yield from members(kind)


def config_keys():
    for name, section in SECTIONS.items():
        yield name
        yield from (f"  {key}" for key in sorted(section.model_fields))


def surface():
    parts = {"Commands": commands(), "Python": python(), "Config": config_keys()}
    return "\n".join("\n".join([f"# {title}", *lines, ""]) for title, lines in parts.items())


def test_the_public_surface_is_as_recorded():
    assert surface().splitlines() == SNAPSHOT.read_text("utf-8").splitlines()


def test_tools_name_their_options_alike():
    signatures = re.findall(r"^quantline\.tools\..*", surface(), re.MULTILINE)
    assert len(signatures) == len(NAMES)
    for line in signatures:
        assert ("save_as_external_data=False" in line) is not ("evaluate" in line)
        assert "progress" not in line


if __name__ == "__main__":
    SNAPSHOT.write_text(surface(), "utf-8")
