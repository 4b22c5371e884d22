"""Imports a user's plugin class, and computes a digest of the exact code that will run."""

import ast
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from embedding_assets.core.digests import digest_file, digest_of, digest_text
from embedding_assets.core.errors import unknown
from embedding_assets.core.options import invalid

_NOT_THE_USERS = {"embedding_assets", "pydantic", *sys.stdlib_module_names}

_imported: dict[str, tuple[Path, str]] = {}
"""Each module's file and digest when a plugin last used it."""


def import_class(kind: str, base: Path) -> tuple[object, str]:
    """Import `module:Class`, and return it with its code's digest. `base` is searched first."""
    if not re.fullmatch(r"(?!\d)\w+(\.\w+)*:\w+", kind):
        raise invalid(f"{kind!r} is not of the form `my_package.module:Class`.", "kind")
    name, _, attribute = kind.partition(":")
    try:
        module, digests = _import(name, base)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            problem = (
                f"there is no module {name!r}. Put it beside the pipeline file, or install it."
            )
        else:
            problem = f"{name} imports {error.name!r}, which is not installed. Install it."
        raise invalid(problem, "kind") from None
    except Exception as error:
        raise invalid(
            f"importing {name} raised {type(error).__name__}: {error}. Fix the module; "
            f"`python -c 'import {name}'` shows where.",
            "kind",
        ) from None
    if not hasattr(module, attribute):
        own = [n for n, v in vars(module).items() if isinstance(v, type) and v.__module__ == name]
        raise invalid(f"in {name}, {unknown('class', attribute, own)}", "kind")
    found = getattr(module, attribute)
    for ancestor in getattr(found, "__mro__", ()):
        home = ancestor.__module__
        file = getattr(sys.modules.get(home), "__file__", None)
        if file and home not in digests and home.partition(".")[0] not in _NOT_THE_USERS:
            digests[home] = _read(Path(file))[1]
    return found, digest_of(attribute, digests)


def _import(name: str, base: Path) -> tuple[ModuleType, dict[str, str]]:
    importlib.invalidate_caches()
    top = name.partition(".")[0]
    is_local = _file_of(name, base) is not None
    if is_local:  # As Python does for a script, and for good, since a method may import too.
        sys.path[:] = [str(base), *(entry for entry in sys.path if entry != str(base))]
    roots = [base] if is_local else _installed_roots(top)
    sources = _sources(name, roots, "" if is_local else top)
    if any(_imported.get(module, now) != now for module, now in sources.items()):
        # Edited since this process imported it, or another pipeline's module of the same name.
        tops = {module.partition(".")[0] for module in sources}
        for module in [m for m in sys.modules if m.partition(".")[0] in tops]:
            if module in _imported or any(f"{m}.".startswith(f"{module}.") for m in sources):
                del sys.modules[module]
                _imported.pop(module, None)
    # Bytecode is trusted by its source's size and whole second, which an edit may not change.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        imported = importlib.import_module(name)
        file = getattr(imported, "__file__", None)
        if name in sources and Path(file or "").resolve() != sources[name][0].resolve():
            raise ImportError(f"{file or 'a built-in module'} has that name too, so rename yours")
    finally:
        sys.dont_write_bytecode = before
        _imported.update({m: now for m, now in sources.items() if _is_ours(m, now[0])})
    return imported, {module: digest for module, (_, digest) in sources.items()}


def _is_ours(module: str, file: Path) -> bool:
    """Return False if the module's name belongs to a library, which must stay imported."""
    if module not in sys.modules:
        return module.partition(".")[0] not in _NOT_THE_USERS
    return Path(getattr(sys.modules[module], "__file__", None) or "").resolve() == file.resolve()


def _installed_roots(top: str) -> list[Path]:
    spec = importlib.util.find_spec(top)
    if spec is None:
        return []
    paths = list(spec.submodule_search_locations or filter(None, [spec.origin]))
    return [Path(path).parent for path in paths]


def _file_of(module: str, root: Path) -> Path | None:
    stem = root.joinpath(*module.split("."))
    return next((p for p in (stem / "__init__.py", stem.with_suffix(".py")) if p.is_file()), None)


def _sources(name: str, roots: list[Path], only: str) -> dict[str, tuple[Path, str]]:
    """Return the file and digest of a module, and of all modules that it imports from `roots`.

    `only` limits the search to one top-level package.
    """
    found: dict[str, tuple[Path, str]] = {}
    waiting = [name]
    while waiting:
        module = waiting.pop()
        top = module.partition(".")[0]
        if not module or module in found or only not in ("", top):
            continue
        waiting.append(module.rpartition(".")[0])
        if file := next(filter(None, (_file_of(module, root) for root in roots)), None):
            tree, digest = _read(file)
            found[module] = file, digest
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            waiting += [m for m in _imports(tree, package) if m.split(".")[0] not in _NOT_THE_USERS]
    return found


def _read(file: Path) -> tuple[ast.AST, str]:
    """Return a module's syntax tree and its digest, which ignores comments and layout."""
    if file.suffix != ".py":
        return ast.parse(""), digest_file(file)
    tree = ast.parse(file.read_bytes(), file.name)
    return tree, digest_text(ast.unparse(tree))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield every imported name that may be a module, including imports inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)
