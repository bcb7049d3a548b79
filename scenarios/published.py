"""The rotation and oscillatory benchmarks of Fukumizu, Song and Gretton (2013), under every rule."""

import pandas as pd
import xarray as xr
from common import figure, parse, show

import kbfilter as kb

# Read from their Fig. 4, for 800 training rows.
PUBLISHED = {"rotation": 0.049, "oscillator": 0.058}

options = parse(__doc__)
errors = pd.DataFrame({"published, 800 rows": PUBLISHED})
for name in PUBLISHED:
    system = getattr(kb.simulators, name)()
    train, test = (
        system.simulate(min(options.rows, 800), 2 * options.seed),
        system.simulate(options.rows, 2 * options.seed + 1),
    )
    for rule in ("kbr", "iw", "kalman", "auto"):
        scores = kb.KernelBayesFilter(rule, rng=options.seed).fit(*train).evaluate(*test)["scores"].to_pandas()
        errors.loc[name, ["kalman decoder", rule]] = scores.loc[["kalman decoder", "kbfilter"], "rmse"].to_numpy() ** 2

print("Mean squared error, summed over both coordinates")
show(errors)
xr.DataArray(errors, dims=("problem", "filter"), name="mse").to_netcdf(options.out / "published.nc")
picture = figure(8, 3.5)
errors.plot.bar(
    ax=picture.subplots(), rot=0, ylabel="mean squared error", edgecolor="white", colormap="cividis"
).legend(bbox_to_anchor=(1, 1), loc="upper left")
picture.savefig(options.out / "published.png")
