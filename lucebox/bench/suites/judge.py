"""Runs a model's function against checks, in a process of its own. Exit 0 means that it passed.

The code comes from a server, so it gets only what pure computation needs: no imports, a short list
of built-ins, and the public methods of plain data.
"""

import __future__

import ast
import builtins
import json
import resource
import sys

MEMORY_LIMIT_BYTES = 512 << 20
DATA_TYPES = (int, float, str, list, tuple, dict, set, bool)
ALLOWED_BUILTINS = (
    *("abs", "all", "any", "chr", "divmod", "enumerate", "filter", "isinstance", "len", "map"),
    *("max", "min", "ord", "pow", "print", "range", "reversed", "round", "sorted", "sum", "zip"),
    *("TypeError", "ValueError", *(kind.__name__ for kind in DATA_TYPES)),
)
# The format methods are left out, because a format string can reach any attribute.
ALLOWED_METHODS = {
    name for kind in DATA_TYPES for name in dir(kind) if not name.startswith(("_", "format"))
}
BANNED_NODES = ast.Import | ast.ImportFrom | ast.ClassDef | ast.MatchClass


def is_pure(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ALLOWED_METHODS
    if isinstance(node, ast.Name):
        return not node.id.startswith("__")
    return not isinstance(node, BANNED_NODES)


def passes_checks() -> bool:
    source, name, checks = json.load(sys.stdin)
    module = ast.parse(source)
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    if not all(map(is_pure, ast.walk(module))):
        return False
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    scope = {"__builtins__": {key: getattr(builtins, key) for key in ALLOWED_BUILTINS}}
    exec(compile(module, "<reply>", "exec", __future__.annotations.compiler_flag), scope)
    return all(eval(f"{name}(*{arguments!r})", scope) == result for arguments, result in checks)


if __name__ == "__main__":
    sys.exit(0 if passes_checks() else 1)
