"""The names that users write: commands, flags, options, asset keys and Python signatures."""

import inspect
import typing

import typer

import embedding_assets
from embedding_assets import plugins
from embedding_assets.cli import looking
from embedding_assets.core.options import Options
from embedding_assets.encoders import IMAGE_KINDS, TEXT_KINDS
from embedding_assets.exports import EXPORT_KINDS
from embedding_assets.filters import FILTER_KINDS
from embedding_assets.pipeline import recipes
from embedding_assets.pipeline.spec import Spec
from embedding_assets.plugins import _adapters
from embedding_assets.sources import SOURCE_KINDS

_KINDS = {
    "source": SOURCE_KINDS | {"plugin": _adapters.PluginSource},
    "text_embeddings": TEXT_KINDS | {"plugin": _adapters.PluginTextEncoder},
    "image_embeddings": IMAGE_KINDS | {"plugin": _adapters.PluginImageEncoder},
    "filters": FILTER_KINDS | {"plugin": _adapters.PluginFilter},
    "exports": EXPORT_KINDS | {"plugin": _adapters.PluginExport},
}


def _commands():
    for name, command in typer.main.get_command(looking.app).commands.items():
        yield f"command {name}"
        for position, parameter in enumerate(command.params):
            for flag in parameter.opts:
                spelt = flag if flag.startswith("-") else f"argument {position}"
                yield f"command {name} {spelt} = {parameter.default}"
                if spelt.startswith("argument"):  # One that was required may gain a default.
                    yield f"command {name} {spelt} = None"


def _parts(annotation):
    yield annotation
    for inner in typing.get_args(annotation):
        yield from _parts(inner)


def _options(model, prefix):
    """With their defaults, which can never change: a fingerprint leaves defaults out."""
    for name, field in model.model_fields.items():
        if name in getattr(model, "withheld", ()):
            continue
        default = field.default.settings() if isinstance(field.default, Options) else field.default
        yield f"option {prefix}{name}"  # One that was required may gain a default.
        if not field.is_required():
            yield f"option {prefix}{name} = {default!r}"
        if model is Spec and name in _KINDS:
            for kind, options in _KINDS[name].items():
                yield from _options(options, f"{name}[{kind}].")
            continue
        for part in _parts(field.annotation):
            if typing.get_origin(part) is typing.Literal:
                yield from (f"choice {prefix}{name}: {value}" for value in typing.get_args(part))
            elif inspect.isclass(part) and issubclass(part, Options):
                yield from _options(part, f"{prefix}{name}.")


def _dagster(file):
    definitions = embedding_assets.build_definitions(file)
    graph = definitions.resolve_asset_graph()
    for key in graph.get_all_asset_keys():
        partitions = graph.get(key).partitions_def
        yield f"asset {key.to_user_string()}" + (f" by {partitions.name}" if partitions else "")
    yield from (f"check {key.to_user_string()}" for key in graph.asset_check_keys)
    for what in ("jobs", "schedules", "sensors"):
        yield from (f"{what[:-1]} {entry.name}" for entry in getattr(definitions, what))
    yield from (f"resource {key}" for key in definitions.resources)
    settings = definitions.resources["compute"].resource_cls.model_fields
    yield from (f"resource compute.{name}" for name in settings)


def _signature(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"python {name}({where}: {parameter.name}{default})"


def _python(folder):
    yield from (f"python {name}" for name in embedding_assets.__all__)
    yield from (f"python plugins.{name}" for name in plugins.__all__)
    for name in ("build_definitions", "load_encoder", "open_dataset"):
        yield from _signature(name, getattr(embedding_assets, name))
    for name in ("Row", "Sample"):
        yield from _signature(f"plugins.{name}", getattr(plugins, name))
    data = embedding_assets.open_dataset(folder / "table.yaml")
    for name in ("get", "search", "table", "torch"):
        yield from _signature(f"open_dataset().{name}", getattr(data, name))
    encoder = embedding_assets.load_encoder(folder / "plugin.yaml", "letters")
    yield from _signature("load_encoder().encode", encoder.encode)


def surface(folder):
    """A line for each name. `folder` is a copy of the fixture."""
    assets = (line for file in folder.glob("*.yaml") for line in _dagster(file))
    named = (f"recipe {name}" for name in recipes.names())
    return sorted({*_commands(), *_options(Spec, ""), *assets, *named, *_python(folder)})
