import subprocess
import sys

import pytest

SCRIPT = """
import resource
import numpy as np, pandas as pd, kbfilter as kb

rng = np.random.default_rng(0)
states = rng.normal(size=(60, 2))
model = kb.KernelBayesFilter(rng=0).fit(states, states + rng.normal(size=(60, 2)))
long = model.filter(np.zeros((3, 2))).isel(time=np.zeros(100_000, int))
with open("/proc/self/statm") as status:
    cap = int(status.read().split()[0]) * resource.getpagesize() + 400_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for attempt in (
    lambda: kb.KernelBayesFilter().fit(np.zeros((100, 65)), np.zeros(100)),
    lambda: kb.KernelBayesFilter().fit(np.zeros(10), np.zeros((10, 5000))),
    lambda: kb.KernelBayesFilter().fit(*[np.broadcast_to(0.0, 30_000_000)] * 2),
    lambda: kb.KernelBayesFilter(atoms=10**9),
    lambda: model.forecast(states, steps=10**9),
    lambda: model.filter(pd.DataFrame(np.zeros((40_000, 2)), index=2000 * np.arange(40_000))),
    lambda: long.grid(100),
    lambda: long.sample(10**6),
):
    try:
        attempt()
    except kb.InputError as error:
        print(error)
print(len(model.filter(pd.DataFrame(np.zeros((2, 2)), index=[0, 10**9]))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is set through /proc")
def test_input_past_a_limit_is_refused_under_a_memory_cap():
    lines = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    sizes = [
        "65",
        "5,000",
        "30,000,000",
        "1,000,000,000",
        "1,000,000,000",
        "79,998,001",
        "1,000,000,000",
        "200,000,000,000",
    ]
    assert [line.split(": ")[1].split(", and the limit is")[0] for line in lines[:-1]] == sizes
    assert lines[-1] == "2"
