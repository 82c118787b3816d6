"""The rules of docs/architecture.md that the compiler does not hold us to."""

import ast
import graphlib
import re

import pytest
from support import ROOT

MODEL = ROOT / "crates" / "halfbyte-model" / "src"


def code(path):
    """Without comments and unit tests."""
    return re.sub(r"//.*", "", path.read_text().split("#[cfg(test)]")[0])


def dependencies(source):
    """For each top-level module of a crate, the others that it names."""
    root = code(source / "lib.rs")
    homes = {module: module for module in re.findall(r"mod (\w+);", root)}
    for module, names in re.findall(r"pub use (\w+)::([^;]+);", root):
        homes |= dict.fromkeys(re.findall(r"\w+", names), module)
    graph = {}
    for path in source.rglob("*.rs"):
        module = path.relative_to(source).parts[0].removesuffix(".rs")
        names = re.findall(r"crate::(\w+)", code(path))
        for group in re.findall(r"crate::\{([^;]+)\};", code(path)):
            names += re.findall(r"(?<!:)\b\w+", re.sub(r"\{[^}]*\}", "", group))
        used = {homes[name] for name in names if name in homes}
        graph.setdefault(module, set()).update(used - {module})
    return graph


@pytest.mark.parametrize("crate", ["halfbyte", "halfbyte-model", "halfbyte-cli"])
def test_modules_form_no_cycle(crate):
    graph = dependencies(ROOT / "crates" / crate / "src")
    assert sum(map(len, graph.values())) >= len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_python_modules_form_no_cycle():
    """Imports inside functions count too."""
    source = ROOT / "python"
    names = {
        path: ".".join(path.relative_to(source).with_suffix("").parts)
        for path in source.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__"): path for path, name in names.items()}
    graph = {module: set() for module in modules}
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else []:
                inner = f"{node.module}.{alias.name}"
                is_module = inner in modules or inner == "halfbyte._native"
                graph[module].add(inner if is_module else node.module)
        graph[module].discard(module)
    assert sum(map(len, graph.values())) >= len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_architecture_module_reads_the_model_type():
    readers = [path for path in MODEL.rglob("*.rs") if '"model_type"' in code(path)]
    # A model card has a key of the same name.
    readers.remove(MODEL / "export" / "gguf" / "card.rs")
    assert {path.relative_to(MODEL).parts[0] for path in readers} == {"architecture"}
