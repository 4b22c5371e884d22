"""Loads and validates a pipeline file, with errors that give the line and the option."""

import io
import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from embedding_assets.core.decoding import open_text
from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import LocationText
from embedding_assets.pipeline.checks import CheckedSpec
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.pipeline.spec import Spec
from embedding_assets.sources.tabular.structured import WrittenFloat
from embedding_assets.store.locations import Location, Locator

PIPELINES_VARIABLE = "EMBEDDING_ASSETS_PIPELINES"

_MOST_ERRORS = 5
_DEEPEST, _MOST_VALUES, _LONGEST_NUMBER = 50, 1_000_000, 20
_DAGSTERS_OWN = ("dagster.yaml", "workspace.yaml")


class _Loader(yaml.SafeLoader):
    """A strict YAML loader, which never silently drops a key or changes a value's meaning."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth, self._sizes = 0, dict[int, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuse what is nested too deeply, or what its aliases make too large."""
        mark, self._depth = self.peek_event().start_mark, self._depth + 1  # type: ignore[no-untyped-call]
        if self._depth > _DEEPEST:
            raise yaml.MarkedYAMLError(
                problem=f"it is nested over {_DEEPEST} deep", problem_mark=mark
            )
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            inner = (
                chain.from_iterable(node.value)
                if isinstance(node, yaml.MappingNode)
                else node.value
            )
            parts = () if isinstance(node, yaml.ScalarNode) else inner
            self._sizes[id(node)] = 1 + sum(self._sizes[id(part)] for part in parts)
        if self._sizes.get(id(node), math.inf) > _MOST_VALUES:  # An alias may be inside its anchor.
            problem = f"it holds over {_MOST_VALUES:,} values, with its aliases written out"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    problem = f"the key {key.value!r} is a duplicate; remove one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"  # `007` and `no` are labels, not 7 and false.
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """Parse an integer, but keep `0123` as text, because it may be a commit or a folder.

        An option that wants a number converts the text later.
        """
        text = str(node.value)
        if len(text) > _LONGEST_NUMBER and not text.startswith("0"):
            problem = (
                f"a number has over {_LONGEST_NUMBER} digits; put quotes around it if it is text"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return text if text.startswith("0") and text != "0" else super().construct_yaml_int(node)

    def construct_yaml_float(self, node: yaml.ScalarNode) -> float:
        """Parse a float and keep its spelling, so that the folder `2024.10` is not `2024.1`."""
        try:
            return WrittenFloat(str(node.value))
        except ValueError:
            return super().construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_yaml_float)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def pipeline_files(paths: str) -> list[Path]:
    """Return the pipeline files in a list of files and folders, separated as in `PATH`."""
    found: list[Path] = []
    for named in (Path(text).expanduser().absolute() for text in paths.split(os.pathsep) if text):
        inside = [
            path
            for path in sorted(named.glob("[!.]*"))
            if path.suffix in (".yaml", ".yml") and path.name not in _DAGSTERS_OWN
        ]
        if named.is_dir() and not inside:
            raise PipelineError(f"{named} holds no .yaml file. Check {PIPELINES_VARIABLE}.")
        found += inside or [named]
    return list(dict.fromkeys(found))


def load_pipeline(path: str | os.PathLike[str]) -> Pipeline:
    file = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        data = file.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise PipelineError(
            f"There is no pipeline file {path}. `embedding-assets init SOURCE` writes one."
        ) from None
    return pipeline_from_bytes(data, file, str(path))


def store_named_in(file: Path) -> Location | None:
    """Return the store that another pipeline file names, or None if that cannot be read.

    The file is not validated, because its plugins must not be imported.
    """
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValidationError):
        text = str(yaml.load(file.read_bytes(), _Loader)["store"])
        return Locator(file.parent)(TypeAdapter(LocationText).validate_python(text))
    return None


def pipeline_from_bytes(data: bytes, file: Path, name: str, is_past: bool = False) -> Pipeline:
    """Decode and validate the content of a pipeline file. `name` is used in messages.

    `is_past` marks the file of a recorded version, whose results can be read without its models'
    code.
    """
    try:
        stream, guessed = open_text(io.BytesIO(data), None, newline=None)
        text = stream.read()
        text.encode()
    except UnicodeError:
        raise PipelineError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    if guessed:
        logging.getLogger("embedding_assets").warning(
            "%s is not UTF-8 and was read as windows-1252. If that is wrong, save it as UTF-8.",
            name,
        )
    spec = parse_spec(text, name, file.parent, is_past)
    return Pipeline(
        spec,
        file,
        digest_bytes(data),
        text,
        partial(pipeline_from_bytes, data, file, name, is_past),
    )


def parse_spec(text: str, name: str, base: Path | None = None, is_past: bool = False) -> Spec:
    """Parse and validate a pipeline file's text. Raises PipelineError with the problems found.

    `base` is the folder of the user's plugins and their files. It defaults to the working folder.
    """
    try:
        document = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise PipelineError(_syntax_message(error, name, text)) from None
    if not isinstance(document, dict):
        raise PipelineError(
            f"{name} is not a pipeline file: it needs `name`, `source` and `store`."
        )
    try:
        return CheckedSpec.model_validate(
            document, context={"base": base, "is_past": is_past} if base else None
        )
    except ValidationError as error:
        root = yaml.compose(text, _Loader)
        assert root is not None
        by_position: dict[str, str] = {}
        for details in error.errors():
            position, problem = _describe(details, root)
            by_position.setdefault(position, f"{name}{position}: {problem:.2000}")
        raise PipelineError("\n".join(list(by_position.values())[:_MOST_ERRORS])) from None


def _syntax_message(error: yaml.YAMLError, name: str, text: str) -> str:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
    if mark is None:
        return f"{name} is not valid YAML: {problem}."
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    hint = ""
    if "\\" in line:
        hint = " Inside double quotes a backslash starts an escape: use single quotes or slashes."
    elif "\t" in line:
        hint = " Indent with spaces, not tabs."
    elif "\xa0" in text:
        number = text[: text.index("\xa0")].count("\n") + 1
        hint = f" Line {number} holds a no-break space: type an ordinary one."
    elif "{" in line:
        hint = " Put quotes around a path template."
    return f"{name}, line {mark.line + 1}: {problem}.{hint}"


def _describe(details: ErrorDetails, root: yaml.Node) -> tuple[str, str]:
    """Return an error's position, such as `, line 4, source.path`, and its message."""
    path = [*details["loc"], *details.get("ctx", {}).get("option_path", ())]
    found, line = _follow(root, path)
    problem = details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing":
        problem = f"`{path[-1]}` is required."
    elif details["type"] == "string_type" and isinstance(details["input"], dict):
        problem = "expected text. Put quotes around a path template."
    elif details["type"] in ("model_type", "dict_type"):
        problem = f"expected a mapping of options, not {details['input']!r}."
    elif details["type"] not in ("invalid", "value_error"):
        problem = f"{problem[0].lower()}{problem[1:]}, not {details['input']!r}."
    return (f", line {line}, {'.'.join(found)}" if found else ""), problem


def _follow(node: yaml.Node, path: Sequence[str | int]) -> tuple[list[str], int]:
    """Return the leading part of `path` that exists in the file, and the line of its last key."""
    found, line = [], 0
    for step in path:
        if isinstance(node, yaml.MappingNode):
            pair = next(((k, v) for k, v in node.value if k.value == str(step)), None)
        elif (
            isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value)
        ):
            pair = node.value[step], node.value[step]
        else:
            pair = None
        if pair is None:
            break
        found.append(str(step))
        line, node = pair[0].start_mark.line + 1, pair[1]
    return found, line
