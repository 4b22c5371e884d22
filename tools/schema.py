"""Builds the JSON Schema of a pipeline file from the option classes and their docstrings."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from embedding_assets.compute.options import Compute
from embedding_assets.core.options import Options
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.splits import Splits
from embedding_assets.encoders import IMAGE_KINDS, TEXT_KINDS, VIDEO_KINDS
from embedding_assets.encoders.captioner import CAPTIONER_KINDS
from embedding_assets.encoders.options import TextOptions
from embedding_assets.exports import EXPORT_KINDS
from embedding_assets.filters import FILTER_KINDS
from embedding_assets.filters.linear_head import LinearHead
from embedding_assets.pipeline.spec import Spec
from embedding_assets.sources import SOURCE_KINDS

Schema: TypeAlias = dict[str, Any]

KINDS: dict[str, Mapping[str, type[Options]]] = {
    "source": SOURCE_KINDS,
    "generated_texts": CAPTIONER_KINDS,
    "text_embeddings": TEXT_KINDS,
    "image_embeddings": IMAGE_KINDS,
    "video_embeddings": VIDEO_KINDS,
    "filters": FILTER_KINDS,
    "exports": EXPORT_KINDS,
}
"""For each section whose entries have a `kind`, the option class of each kind."""

_USUAL_KIND = "transformers"
_SIMPLE: dict[object, Schema] = {
    str: {"type": ["string", "number"]},  # YAML reads `2024` as a number, and we take it as text.
    ArrayRef: {"type": "string"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    NoneType: {"type": "null"},
    Any: {},
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_OTHER_FORMS: dict[tuple[type[Options], str], Schema] = {
    (Spec, "download"): {"type": "boolean"},
    (Spec, "sensor"): {"type": "boolean"},
    (Compute, "device"): {"type": "array"},
    (TextOptions, "chat_template"): {"type": "boolean"},
}
"""What an option's own validator accepts besides its declared type."""


@cache
def _own_descriptions(options: type) -> dict[str, str]:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(options))).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(line.target): " ".join(ast.literal_eval(below.value).split())
        for line, below in pairwise(definition.body)
        if isinstance(line, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def description_of(options: type[Options], name: str) -> str:
    """Return the docstring below an option, from the nearest class that gives it one."""
    for owner in options.__mro__:
        if issubclass(owner, Options) and (found := _own_descriptions(owner).get(name)):
            return found
    raise LookupError(f"{options.__name__}.{name} has no description. Put a docstring below it.")


def summary_of(options: type[Options]) -> str:
    """Return a class's own docstring as one paragraph."""
    if not options.__doc__:
        raise LookupError(f"{options.__name__} has no description. Give the class a docstring.")
    return " ".join(options.__doc__.split())


def options_of(options: type[Options]) -> dict[str, FieldInfo]:
    """Return the options that a pipeline file can set, without `kind`."""
    hidden = {"kind", "shares"} if options is Splits else {"kind"}
    return {name: field for name, field in options.model_fields.items() if name not in hidden}


def is_required(options: type[Options], name: str) -> bool:
    """A `linear_head` with a `model` needs no `path`."""
    return options.model_fields[name].is_required() and (options, name) != (LinearHead, "path")


class SchemaBuilder:
    """Turns type annotations into JSON Schema, and collects a definition for each option class."""

    def __init__(self) -> None:
        self.classes: dict[type[Options], Schema] = {}

    def document(self) -> Schema:
        root = self._of_class(Spec)
        definitions = {options.__name__: schema for options, schema in self.classes.items()}
        head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Pipeline file"}
        return head | root | {"definitions": definitions}

    def _of_class(self, options: type[Options]) -> Schema:
        properties: Schema = {"kind": {}} if "kind" in options.model_fields else {}
        for name, field in options_of(options).items():
            kinds = KINDS.get(name) if options is Spec else None
            forms = [self._of_type(Annotated[field.annotation, field], kinds)]
            forms += [
                form
                for (owner, own), form in _OTHER_FORMS.items()
                if own == name and issubclass(options, owner)
            ]
            # A section whose entries are all commented out is null.
            forms += [_SIMPLE[NoneType]] * (options is Spec and not field.is_required())
            described = {"description": description_of(options, name)}
            properties[field.alias or name] = described | {"anyOf": forms}
        return {
            "description": summary_of(options),
            "type": "object",
            "properties": properties,
            "required": [name for name in options_of(options) if is_required(options, name)],
            "additionalProperties": {"type": "number"} if options is Splits else False,
        }

    def _of_type(self, hint: Any, kinds: Mapping[str, type[Options]] | None = None) -> Schema:
        origin, inner = get_origin(hint), get_args(hint)
        if hasattr(hint, "__value__"):  # A recursive alias, such as pydantic's JsonValue.
            return {}
        if origin is Annotated:
            return self._of_annotated(inner[0], inner[1:], kinds)
        if origin in (Union, UnionType):
            return {"anyOf": [self._of_type(one, kinds) for one in inner]}
        if origin is Literal:
            return {"enum": list(inner)}
        if origin is dict:
            return {"type": "object", "additionalProperties": self._of_type(inner[1], kinds)}
        if origin is list or (origin is tuple and inner[-1] is ...):
            return {"type": "array", "items": self._of_type(inner[0], kinds)}
        if origin is tuple:
            size = {"minItems": len(inner), "maxItems": len(inner)}
            return {"type": "array", "items": list(map(self._of_type, inner))} | size
        if hint in _SIMPLE:
            return _SIMPLE[hint]
        if kinds:
            return self._of_kinds(kinds)
        if hint not in self.classes:
            self.classes[hint] = self._of_class(hint)
        return {"$ref": f"#/definitions/{hint.__name__}"}

    def _of_annotated(
        self, hint: Any, notes: tuple[Any, ...], kinds: Mapping[str, type[Options]] | None
    ) -> Schema:
        schema = self._of_type(hint, kinds)
        notes = tuple(one for note in notes for one in getattr(note, "metadata", [note]))
        schema = schema | {
            keyword: getattr(note, name)
            for note in notes
            for name, keyword in _BOUNDS.items()
            if hasattr(note, name)
        }
        is_one_or_more = any(isinstance(note, BeforeValidator) for note in notes)
        if is_one_or_more and isinstance(schema.get("items"), dict):
            return {"anyOf": [schema["items"], schema]}
        return schema

    def _of_kinds(self, kinds: Mapping[str, type[Options]]) -> Schema:
        """An entry has the options of its kind. A plugin, named with a colon, may have any."""
        cases = [
            {
                "if": {
                    "properties": {"kind": {"const": kind}},
                    "required": [] if kind == _USUAL_KIND else ["kind"],
                },
                "then": self._of_type(options),
            }
            for kind, options in kinds.items()
        ]
        choices = [{"enum": list(kinds)}, {"type": "string", "pattern": ":"}]
        return {
            "type": "object",
            "properties": {"kind": {"description": "The kind of this entry.", "anyOf": choices}},
            "required": [] if _USUAL_KIND in kinds else ["kind"],
            "allOf": cases,
        }
