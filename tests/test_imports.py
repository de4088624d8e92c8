import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support import ROOT


def test_no_module_imports_itself_by_any_route():
    files = {
        ".".join([*prefix, *path.relative_to(ROOT).with_suffix("").parts]): path
        for folder, prefix in (("mlx_lattice", []), ("lowering", ["mlx_lattice"]))
        for path in (ROOT / folder).rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in files}
    imports = {}
    for name, path in files.items():
        found = imports[name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names} & modules
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                inner = (f"{base}.{alias.name}" for alias in node.names)
                found |= {module if module in modules else base for module in inner} & modules
    assert len(list(TopologicalSorter(imports).static_order())) == len(modules) > 100
