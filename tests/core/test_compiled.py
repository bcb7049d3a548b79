import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from kbfilter.core import compiled
from kbfilter.core.arrays import _whiten, whiten

pytestmark = pytest.mark.slow

LOOP = """
from kbfilter.core import compiled

compiled.PATIENCE = 0
__name__ = "kbfilter.core"

@compiled.compiled
def doubled(x):
    return 2 * x

print(doubled(2), doubled(2.0))
"""
CALLER = """
from package.core.compiled import compiled
from package.constants import FACTOR

@compiled
def scaled(x):
    return FACTOR * x
"""
# A user's own function keeps Numba's stamp, so it is loaded from the cache whatever becomes of the package.
MAIN = """
import numba
from package.caller import scaled

@numba.njit(cache=True)
def own():
    return 0

own()
print(scaled(1), len(scaled.stats.cache_hits), len(own.stats.cache_hits))
"""


def run(script, stderr=subprocess.PIPE, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True, "env": inherited | environment}
    return subprocess.run([sys.executable, script], check=True, **options)


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "loop.py"
    path.write_text(LOOP)
    return path


@pytest.fixture
def main(tmp_path):
    """A script beside a small package that has our `compiled`. It prints a result, and two counts of cache hits."""
    package = tmp_path / "package"
    (package / "core").mkdir(parents=True)
    shutil.copy(compiled.__file__, package / "core")
    (package / "caller.py").write_text(CALLER)
    (package / "constants.py").write_text("FACTOR = 2")
    (tmp_path / "main.py").write_text(MAIN)
    return tmp_path / "main.py"


def upgrade(main):
    (main.parent / "package" / "constants.py").write_text("FACTOR = 30")


def test_a_change_to_another_module_compiles_our_functions_again_and_no_others(main):
    assert run(main).stdout == "2 0 0\n"
    assert run(main).stdout == "2 1 1\n"
    upgrade(main)
    assert run(main).stdout == "30 0 1\n"


def flipped(contents):
    """With a changed byte in the machine code, where the pickle around it stays valid."""
    at = len(contents) // 4
    return contents[:at] + bytes([contents[at] ^ 255]) + contents[at + 1 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [("nbi", lambda contents: b""), ("nbc", lambda contents: contents[:100]), ("nbc", flipped)],
    ids=["empty index", "cut code", "changed code"],
)
def test_a_damaged_cache_file_is_replaced(main, suffix, damage):
    run(main)
    (path,) = main.parent.rglob(f"caller.*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert run(main).stdout == "2 0 1\n"
    assert run(main).stdout == "2 1 1\n"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on the size of a file")
def test_a_full_disk_is_not_fatal_and_does_not_revive_stale_code(main):
    run(main)
    upgrade(main)
    (index,) = main.parent.rglob("caller.*.nbi")
    before = index.read_bytes()
    room = len(before) + 100  # for the index, but not for the code
    limited = main.with_name("limited.py")
    limited.write_text(f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))\nimport main")
    assert run(limited, PYTHONDONTWRITEBYTECODE="1").stdout.startswith("30 0")
    assert index.read_bytes() != before
    assert run(main).stdout.startswith("30 0")


@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache folder is moved through XDG_CACHE_HOME")
def test_code_compiles_quietly_with_nowhere_to_keep_it(script):
    blocked = script.with_name("__pycache__")
    blocked.touch()  # a file in place of a folder stops even the superuser
    done = run(script, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert (done.stdout, done.stderr) == ("4 4.0\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_a_terminal_hears_of_compiling_once_and_not_when_the_code_is_cached(script):
    screen, terminal = os.openpty()
    for _ in range(2):
        run(script, terminal)
    os.write(terminal, b"end")
    heard = b""
    while not heard.endswith(b"end"):
        heard += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert heard.count(b"compiling") == 1


def test_any_kind_of_array_shares_one_compilation():
    covariance = np.array([[4.0, 1.0], [1.0, 2.0]])
    for kind in (covariance.T, covariance.astype(np.float32), np.broadcast_to(covariance, (1, 2, 2))):
        np.testing.assert_allclose(whiten(kind).squeeze(), np.linalg.inv(np.linalg.cholesky(covariance)))
    assert len(_whiten.signatures) == 1


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
def test_an_interrupt_during_a_call_comes_out_as_itself():
    @compiled.compiled
    def ends(count: int) -> tuple[np.ndarray, np.ndarray]:
        values = np.ones(2)
        for _ in range(count):
            values[0] = np.cos(values[0])
        return values[:1], values[1:]

    ends(1)
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
            while True:
                ends(1_000_000)
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
