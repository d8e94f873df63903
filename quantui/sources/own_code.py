"""Which of a folder's files are a model's own code, found by reading and never by running them."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

_CLASS = re.compile(r"((?:\w+[./])*[\w-]+)\.\w+")  # `repository--module.Class` lives elsewhere, and does not match.
_PLAIN_NAME = re.compile(r"\w[\w.-]*")


def own_code_files(folder: Path, configs: Iterable[Mapping[str, Any]]) -> set[str]:
    """The modules that the configs name, all that those import, and the vocabularies that they declare."""
    named = (each.get(key) for each in configs for key in ("auto_map", "custom_pipelines"))
    classes = filter(None, (_CLASS.fullmatch(text) for text in _strings(list(named)) if "--" not in text))
    waiting = [PurePosixPath(match[1].replace(".", "/")) for match in classes]
    found: set[str] = set()
    while waiting:
        module = waiting.pop()
        for name in (f"{module}.py", f"{module}/__init__.py"):
            if name not in found and (folder / name).is_file():
                nodes = _parsed(folder / name)
                found |= {name, *_vocabularies(nodes)}
                waiting += _imports(nodes, PurePosixPath(name))
    return found


def _strings(node: object) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for each in node.values() if isinstance(node, dict) else node:
            yield from _strings(each)


def _parsed(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):  # It cannot be imported, so it imports nothing.
        return []


def _imports(nodes: list[ast.AST], file: PurePosixPath) -> Iterator[PurePosixPath]:
    """Only relative ones, since transformers looks for any other among the installed packages."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(file.parents):
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from (each for each in (module, *module.parents) if each.name)
            yield from (module / alias.name for alias in node.names)


def _vocabularies(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target).lower().endswith("vocab_files_names"):
                names = (str(each.value).removeprefix("./") for each in node.value.values if type(each) is ast.Constant)
                yield from filter(_PLAIN_NAME.fullmatch, names)
