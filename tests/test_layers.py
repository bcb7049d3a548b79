import ast
import subprocess
import sys
from pathlib import Path

import kbfilter

PACKAGE = Path(kbfilter.__file__).parent
LAYERS = [
    {"core"},
    {"embeddings"},
    {"regression", "simulators"},
    {"models", "recovery"},
    {"filters"},
    {"selection"},
    {"data"},
    {"io", "plots"},
    {"posterior", "evaluation", "insight"},
    {"tracker"},
    {"estimator"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def imports(path):
    """Every module that a file imports, if only for its types."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    paths = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    return [(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path) for path in paths]


def test_imports_point_down():
    for owner, path in sources():
        for name in imports(path):
            top, _, rest = name.partition(".")
            if top == "kbfilter" and (other := rest.split(".")[0]) not in (owner, "__version__"):
                assert HEIGHT[other] < HEIGHT[owner], f"{path.name} in {owner} imports {name}"


def test_labelled_arrays_stop_at_the_boundary():
    for owner, path in sources():
        if HEIGHT[owner] < HEIGHT["data"] and owner != "simulators":
            assert not {name.split(".")[0] for name in imports(path)} & {"pandas", "xarray"}, path


def test_heavy_modules_load_on_first_use():
    script = (
        "import sys, kbfilter.cli; assert 'numpy' not in sys.modules; "
        "import kbfilter; kbfilter.KernelBayesFilter; assert 'matplotlib' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_every_public_name_resolves():
    assert all(getattr(kbfilter, name) for name in kbfilter.__all__)
