"""The packages' folders are layers: no import points upward, and none closes a cycle."""

import ast
import fnmatch
import re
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
        graph.detector graph.quantization ops functional
        tracing.dynamic_axes patching.swap models.__init__ patching loading models
        graph.commands graph.__init__ tracing exporter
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


FRAMEWORKS = re.compile(
    r"mm(det|cv|engine)|bevformer|grounding|sparse4d|dyhead|hugging|transformers|ultralytics"
    r"|rf.?detr|detectron|swin(?![gd])|FlashDeform",
    re.IGNORECASE,
)
#: Architectures, which are also the names of the heads that a whole detector decodes.
ARCHITECTURES = re.compile(r"detr|yolo|centernet", re.IGNORECASE)
#: Beside the frameworks, the lists of other projects' calls, extensions and ONNX nodes.
MAY_NAME = ("models.", "patching.catalog", "patching.extensions", "graph.importers.")


def model_names(module, text):
    """The frameworks and models in a general module's identifiers, imports and strings.

    A comment or a docstring may give one as an example.
    """
    name = module.partition(".")[2]
    if name.startswith(MAY_NAME) and name != "models.__init__":
        return set()
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    code = ast.dump(tree)
    if name == "__init__":  # which exports a public function of one framework's
        code = re.sub(r"load_mmdet|models\.mmdet", "", code)
    decodes = name.startswith(("graph.detector.", "graph.passes.lower_decode"))
    patterns = [FRAMEWORKS] if decodes else [FRAMEWORKS, ARCHITECTURES]
    return {found[0] for pattern in patterns for found in pattern.finditer(code)}


def test_general_code_names_no_framework_or_model():
    texts = {name: text for name, text in sources().items() if name.startswith("trt_deform_export")}
    assert not {name: found for name in texts if (found := model_names(name, texts[name]))}


@pytest.mark.parametrize(
    "line", ["from .models import bevformer", "is_yolo = True", "f(f'{x} of transformers')"]
)
def test_a_named_model_is_found(line):
    assert model_names("trt_deform_export.exporter", f'"""As in mmdet."""\n{line}')
    assert not model_names("trt_deform_export.exporter", f'"""As in mmdet."""\n# {line}')
