"""Programs rely on all that is in interface.txt, so lines may be added to it, and never changed."""

import inspect
from pathlib import Path

import typer

import paft
from paft.cli.main import app
from paft.integrations import lightning, transformers


def python_names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path
        if inspect.ismodule(value):
            yield from python_names(value)
        elif inspect.isfunction(value):
            yield from arguments(path, value)
        elif not issubclass(value, Exception):
            if value not in (paft.Step, paft.Evaluation):  # only a job makes one
                yield from arguments(path, value)
            for member, attribute in (inspect.get_annotations(value) | vars(value)).items():
                if not member.startswith("_"):
                    yield f"{path}.{member}"
                    if inspect.isfunction(attribute):
                        yield from arguments(f"{path}.{member}", attribute)


def arguments(path, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
        if parameter.name != "self":
            yield f"{path}({where}{parameter.replace(annotation=parameter.empty)})"


def flags(path, command):
    yield path
    for parameter in command.params:
        yield from (f"{path} {word}" for word in parameter.opts if word.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


def interface():
    adapters = [f"{m.__name__}.{name}" for m in (lightning, transformers) for name in m.__all__]
    return [*adapters, *python_names(paft), *flags("paft", typer.main.get_command(app))]


def test_the_public_interface_is_the_pinned_one():
    pinned = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert sorted(interface()) == sorted(pinned)
