"""Forecast the yearly sunspot number, a real series that statsmodels ships (public domain, from NOAA's NGDC)."""

import numpy as np
import pandas as pd
from common import figure, parse, show
from statsmodels.datasets import sunspots
from statsmodels.tsa.ar_model import AutoReg

import kbfilter as kb

SPLIT, HORIZONS = 1940, [1, 3, 11]

options = parse(__doc__)
table = sunspots.load_pandas().data
series = pd.Series(table["SUNACTIVITY"].to_numpy(), pd.Index(table["YEAR"].astype(int), name="time"), name="sunspots")
model = kb.KernelBayesFilter(bounds={"sunspots": (0, None)}, rng=options.seed).fit(observations=series.loc[:SPLIT])
linear, rows = AutoReg(series.loc[:SPLIT].to_numpy(), 9).fit(), []
for year in range(SPLIT, series.index[-1] - max(HORIZONS)):
    past, future = series.loc[:year], model.forecast(series.loc[:year].iloc[-40:], max(HORIZONS))
    truth, (low, high) = series.loc[future.time.values].to_numpy(), future.credible_interval(0.9).values[:, 0].T
    errors = future.mean().values[:, 0] - truth, linear.apply(past.to_numpy()).forecast(len(truth)) - truth
    rows.append([*np.square(errors), (low <= truth) & (truth <= high)])

print(model)
scores = pd.DataFrame(np.mean(rows, 0).T ** [0.5, 0.5, 1], columns=["rmse", "rmse of AR(9)", "90% coverage"])
show(scores.set_axis(scores.index + 1).loc[HORIZONS].rename_axis("years ahead"))
past = series.loc[1930:1980]
future, picture = model.forecast(past, 25), figure(9, 3.5)
future.save(options.out / "sunspots.nc")
future.plot.fan(truth=series.loc[1981:2005], history=model.filter(past), ax=picture.subplots())
picture.savefig(options.out / "sunspots.png")
