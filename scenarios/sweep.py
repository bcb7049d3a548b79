"""Scores over seeds, training sizes and rules, as one labelled Dataset with error bars."""

from itertools import product

import pandas as pd
from common import figure, parse, show

import kbfilter as kb


def more(parser):
    parser.add_argument("--problem", default="growth", help="a function of kbfilter.simulators")
    parser.add_argument("--rules", nargs="+", default=["auto", "kbr", "iw"])
    parser.add_argument("--seeds", type=int, default=4)


options = parse(__doc__, more)
system, scores = getattr(kb.simulators, options.problem)(), {}
sizes = [options.rows // 8, options.rows // 3, options.rows]
for rule, rows, seed in product(options.rules, sizes, range(options.seed, options.seed + options.seeds)):
    model = kb.KernelBayesFilter(rule, rng=seed).fit(*system.simulate(rows, 2 * seed))
    table = model.evaluate(*system.simulate(options.rows // 2, 2 * seed + 1))["scores"].to_pandas()
    scores[rule, rows, seed], scores["kalman decoder", rows, seed] = (
        table.loc["kbfilter"],
        table.loc["kalman decoder"],
    )

runs = pd.DataFrame(scores).T.rename_axis(["rule", "rows", "seed"]).stack().to_xarray()
sweep = runs.to_dataset(name="score").assign(
    mean=runs.mean("seed"), error=runs.std("seed", ddof=1) / options.seeds**0.5
)
sweep.to_netcdf(options.out / "sweep.nc")
nll = sweep.sel(metric="nll", drop=True)
print("NLL, with its standard error over seeds")
show(nll[["mean", "error"]].to_dataframe().unstack("rows"))
picture = figure(6, 4)
ax = picture.subplots()
for rule, marker in zip(nll["rule"].values, "os^vD*x", strict=False):
    ax.errorbar(
        nll["rows"], *(nll[name].sel(rule=rule) for name in ("mean", "error")), marker=marker, capsize=3, label=rule
    )
ax.set(xscale="log", xlabel="training rows", ylabel="NLL")
ax.legend(frameon=False)
picture.savefig(options.out / "sweep.png")
