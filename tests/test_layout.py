"""The packages' folders are layers: no import points upward, and none closes a cycle."""

import ast
import fnmatch
from collections import defaultdict
from importlib.util import resolve_name

import pytest

from tests.data import REPOSITORY

#: Lowest first. A module is in the layer with the longest name that it starts with.
_FOLDERS = {
    "trt_deform": """errors files operators reference formats examples comparison system library
        runtime building detection __init__ cli __main__""",
    "trt_deform_export": """stack_frames graph.ir graph.analysis.shape_inference graph.ir.editor
        graph.ir.plugin_nodes graph.analysis graph.precision.float_conversion graph.passes
        graph.precision graph.compat graph.fusion graph.importers graph.pipeline graph.validation
        graph.detector graph.quantization graph.rewriting ops functional ops.functional
        tracing.dynamic_axes patching.swap models.__init__ patching loading models
        graph.commands graph.__init__ tracing exporter loading.callables
        loading.command_line demo_model demo __init__""",
}
LAYERS = [f"{package}.{name}" for package, names in _FOLDERS.items() for name in names.split()]
WORKSTATION = {"onnx", "onnx_graphsurgeon", "onnxruntime", "torch"}


def sources():
    """Each module's text. A package's own is called `package.__init__`."""
    return {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path.read_text()
        for root in (REPOSITORY / "trt_deform", REPOSITORY / "export/trt_deform_export")
        for path in root.rglob("*.py")
    }


def imports(texts):
    """What each module imports, also inside functions and for type checking."""
    found = defaultdict(set)
    for module, text in texts.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                pairs = [(alias.name, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                base = resolve_name(relative, module.rpartition(".")[0])
                pairs = [(f"{base}.{alias.name}", base) for alias in node.names]
            else:
                continue
            for name, base in pairs:
                ours = (name, f"{name}.__init__", base, f"{base}.__init__")
                found[module].add(next((n for n in ours if n in texts), base.partition(".")[0]))
    return found


def layer(module):
    homes = [name for name in LAYERS if f"{module}.".startswith(f"{name}.")]
    assert homes, f"{module} is in no layer: add it to LAYERS and to docs/architecture.md"
    return LAYERS.index(max(homes, key=len))


def faults(texts):
    edges = {module: names & texts.keys() for module, names in imports(texts).items()}
    found = [
        f"{module} imports {name}, which is above it"
        for module in texts
        for name in edges.get(module, ())
        if layer(name) > layer(module)
    ]
    # What is left after taking away, again and again, the modules that import none of the rest.
    while leaves := [module for module, names in edges.items() if not names & edges.keys()]:
        for module in leaves:
            del edges[module]
    return found + [f"a cycle among {sorted(edges)}"] * bool(edges)


def test_no_import_points_upward_or_closes_a_cycle():
    texts = sources()
    assert len({layer(module) for module in texts}) == len(LAYERS)
    assert not faults(texts)


@pytest.mark.parametrize(
    ("module", "line", "fault"),
    [
        ("trt_deform.formats.shapes", "def f():\n from ..runtime import engine", "above it"),
        ("trt_deform.runtime.memory", "from .engine import Engine", "cycle"),
        ("trt_deform.cli.commands", "import trt_deform_export.exporter", "above it"),
    ],
)
def test_a_wrong_import_is_found(module, line, fault):
    texts = sources()
    texts[module] += f"\n{line}\n"
    assert any(fault in text for text in faults(texts))


def test_a_board_needs_no_workstation_package_and_the_graph_no_torch():
    for module, names in imports(sources()).items():
        if module.startswith("trt_deform."):
            assert not names & WORKSTATION, module
        elif module.startswith("trt_deform_export.graph."):
            assert "torch" not in names, module


def test_each_module_with_a_role_in_the_stack_exists():
    from trt_deform_export.stack_frames import ROLES

    assert all(fnmatch.filter(sources(), name) for name in ROLES)
