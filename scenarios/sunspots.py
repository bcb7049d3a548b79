"""Forecast the yearly sunspot number, a real series that statsmodels ships (public domain, from NOAA's NGDC)."""

import numpy as np
import pandas as pd
from common import figure, parse, show
from statsmodels.datasets import sunspots
from statsmodels.tsa.ar_model import AutoReg

import kbfilter as kb

SPLIT, HORIZONS = 1940, [1, 3, 11]

options, steps = parse(__doc__), max(HORIZONS)
table = sunspots.load_pandas().data
series = pd.Series(table["SUNACTIVITY"].to_numpy(), pd.Index(table["YEAR"].astype(int), name="time"), name="sunspots")
model = kb.KernelBayesFilter(bounds={"sunspots": (0, None)}, rng=options.seed).fit(observations=series.loc[:SPLIT])
report = model.evaluate(observations=series, steps=steps, start=SPLIT + 1)

linear = AutoReg(series.loc[:SPLIT].to_numpy(), 9).fit()
errors = [
    linear.apply(series.loc[:year].to_numpy()).forecast(steps) - series.loc[year + 1 : year + steps]
    for year in report["time"].values
]
scores = report["horizon_scores"].sel(estimator="kbfilter", metric=["rmse", "coverage"]).to_pandas()
scores.insert(1, "rmse of AR(9)", np.sqrt(np.mean(np.square(errors), 0)))
print(model)
show(scores.loc[HORIZONS].rename_axis(index="years ahead", columns=None))

past = series.loc[:1980]
future, picture = model.forecast(past, 25), figure(9, 3.5)
future.save(options.out / "sunspots.nc")
history = model.filter(past).sel(time=slice(1930, None))
future.plot.fan(truth=series.loc[1981:2005], history=history, ax=picture.subplots())
picture.savefig(options.out / "sunspots.png")
