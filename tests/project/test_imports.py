"""Imports point one way, and the heavy ones stay where they belong."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tflite_accel.cache.sources import affects_machine_code

pytestmark = pytest.mark.native

ROOT = Path(__file__).parents[2]
PACKAGES = {"accel": "tflite_accel", "graph": "tflite_accel.graph", "ops": "tflite_accel.ops"}
RUNTIMES = ("ai_edge_litert", "tflite_runtime", "tensorflow")
COMMAND_LINE = ("click", "rich", "PIL", "matplotlib", "soundfile", "soxr")
COMMAND_LINE += ("tflite_accel.cli", "tflite_accel.generated")


def imports_of(path):
    top, *folders = path.parent.parts
    package = ".".join([PACKAGES[top], *folders])
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("late_import"):
            yield f"tflite_accel.{ast.literal_eval(node.args[0])}"


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


SOURCES = [path.relative_to(ROOT) for top in PACKAGES for path in (ROOT / top).rglob("*.py")]
IMPORTS = [(str(path), name) for path in SOURCES for name in imports_of(path)]


def importers(*packages, outside=()):
    return {f for f, name in IMPORTS if within(name, *packages) and not f.startswith(outside)}


def module_of(file):
    """Return a file's name within the package, such as `ops.simd.arm` or `cache.storage`."""
    dotted = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return dotted.removeprefix("accel").lstrip(".")


FILES = {module_of(str(path)): str(path) for path in SOURCES}


def own_imports():
    """Return the package's files that each of its files imports."""
    imported = {file: set() for file in FILES.values()}
    for file, name in IMPORTS:
        # The start-up hook runs as a top-level module, and imports the package as a program does.
        if within(name, "tflite_accel") and not file.startswith("accel/hosts/startup/"):
            module = name.partition(".")[2]
            imported[file].add(FILES.get(module) or FILES[module.rpartition(".")[0]])
    return imported


OWN_IMPORTS = own_imports()
EXECUTOR = {f"accel/runtime/{name}.py" for name in ("executor", "interpreter", "native", "prepare")}

# These lie in ops/codegen, but need no LLVM.
ELF_WRITERS = "ops/codegen/libraries.py", "ops/codegen/linking.py"
ELF_USERS = "accel/delegate/library.py", "accel/jit/building.py"


def generates_code(file):
    in_folder = file.startswith(("ops/simd/", "ops/codegen/"))
    return in_folder or file.endswith(("/kernel.py", "_kernel.py")) or file in EXECUTOR


def test_no_files_import_each_other():
    """Imports for the type checker, inside functions and by `late_import` all count."""
    assert "accel/jit/compiling.py" in OWN_IMPORTS["accel/jit/loader.py"]
    others = {file: imported - {file} for file, imported in OWN_IMPORTS.items()}
    graphlib.TopologicalSorter(others).prepare()  # It raises an error that names a cycle.


def test_no_folders_import_each_other():
    folders = graphlib.TopologicalSorter()
    for file, imported in OWN_IMPORTS.items():
        folder = Path(file).parent
        folders.add(folder, *{Path(other).parent for other in imported} - {folder})
    folders.prepare()


def test_the_kernels_digest_covers_all_that_a_kernel_imports():
    pending = [file for file in OWN_IMPORTS if generates_code(file) or file.endswith("/call.py")]
    assert {"ops/compute/gemm/kernel.py", *EXECUTOR} <= {*pending}
    reached = set()
    while pending:
        if (file := pending.pop()) not in reached:
            reached.add(file)
            # A Target names a core, but no kernel is given a Target.
            skipped = {"ops/target/cores.py"} if file == "ops/target/tiers.py" else set()
            pending += OWN_IMPORTS[file] - skipped
    assert {file for file in reached if not affects_machine_code(module_of(file))} == set()


@pytest.mark.parametrize(("folder", "allowed"), [("ops", ["ops"]), ("graph", ["graph", "ops"])])
def test_imports_point_from_accel_to_graph_to_ops(folder, allowed):
    own = [n for file, n in IMPORTS if file.startswith(folder) and within(n, "tflite_accel")]
    assert own
    assert [name for name in own if not within(name, *map(PACKAGES.get, allowed))] == []


def test_graph_has_no_ctypes_or_llvm():
    assert importers("ctypes", "llvmlite", outside=("accel/", "ops/")) == set()


def test_numba_stays_in_the_kernels():
    assert "ops/codegen/lowering.py" in importers("numba")
    assert [file for file in importers("numba", "llvmlite") if not generates_code(file)] == []


def test_only_code_generators_import_code_generators():
    """A file's name thus tells whether importing it may load Numba."""
    crossings = {
        (file, other)
        for file, imported in OWN_IMPORTS.items()
        for other in imported
        if generates_code(other) and not generates_code(file)
    }
    assert crossings == {
        ("accel/jit/building.py", "ops/codegen/compiler.py"),  # It runs only to compile a kernel.
        ("ops/compute/call.py", "ops/simd/vector.py"),  # Only the type checker follows this one.
        *((file, other) for file in ELF_USERS for other in ELF_WRITERS),
    }


def test_planning_imports_no_numba():
    planners = [module_of(file) for file in OWN_IMPORTS if file.startswith(("graph/", "ops/"))]
    planners = [name for name in planners if not generates_code(FILES[name])]
    planners += ["delegate.reading", "jit.compiling", *map(module_of, ELF_WRITERS)]
    loaded = modules_after(f"import {', '.join(f'tflite_accel.{name}' for name in planners)}")
    assert "tflite_accel.graph.compile" in loaded and loaded.isdisjoint(["numba", "llvmlite"])


def test_one_module_uses_the_private_parts_of_numba():
    assert importers("numba.core", "numba.np", "numba.cpython") == {"ops/codegen/lowering.py"}


def test_only_the_command_line_imports_its_libraries_or_a_runtime():
    outside = ("accel/cli/", "accel/generated/", "accel/__main__.py")
    assert importers(*RUNTIMES, *COMMAND_LINE, outside=outside) == set()


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_delegate_and_its_operators_load_nothing_heavy():
    loaded = modules_after(
        "import tflite_accel.ops.builtins as r, tflite_accel as t; t.Delegate(); r.operators()"
    )
    assert "tflite_accel.ops.builtins.convolution" in loaded
    assert loaded.isdisjoint([*RUNTIMES, *COMMAND_LINE, "numba", "llvmlite.binding"])


def test_the_report_records_load_when_they_are_first_named():
    assert "tflite_accel.report" not in modules_after("import tflite_accel")
    assert "tflite_accel.report" in modules_after("import tflite_accel as t; t.report.Report")


def test_install_loads_only_when_it_is_called_and_imports_no_runtime():
    assert "tflite_accel.hosts" not in modules_after("import tflite_accel")
    loaded = modules_after("import tflite_accel; tflite_accel.install()")
    assert "tflite_accel.hosts" in loaded
    assert loaded.isdisjoint([*RUNTIMES, *COMMAND_LINE, "numba"])


def test_the_command_line_loads_heavy_libraries_only_on_demand():
    heavy = [*RUNTIMES, "matplotlib", "numba", "PIL", "soundfile"]
    assert modules_after("import tflite_accel.cli").isdisjoint(heavy)
