"""Imports point down the list of folders and never go round, and no file outgrows one job."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "pipeline"
ORDER = [
    *("__main__", "__init__", "cli", "demo", "view", "sampling", "export", "api", "decoding"),
    *("executors", "run", "tokenizer", "readers", "store", "codec", "pose", "body"),
    *("section", "errors"),
]
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imported(path):
    """Our modules that a file imports, be it inside a function or for types alone."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in FILES else node.module for name in whole}
    return names & FILES.keys()


def rank(module):
    return ORDER.index(f"{module}.__init__".split(".")[1])


IMPORTS = {module: imported(path) for module, path in FILES.items()}


def test_imports_point_down():
    upward = [(a, b) for a, names in IMPORTS.items() for b in names if rank(b) < rank(a)]
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()


def test_no_file_is_over_600_lines():
    assert [name for name, path in FILES.items() if path.read_bytes().count(b"\n") > 600] == []
