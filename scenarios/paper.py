"""Rerun the experiment of Kanagawa and Fukumizu (2014), and measure convergence rates against their bounds."""

import numpy as np
import pandas as pd
import xarray as xr
from common import figure, parse, show
from scipy import stats

import kbfilter as kb

SIZES = 2 ** np.arange(4, 13)
BOXES = {"[0.5, inf)": (0.5, np.inf), "[-1, 1]": (-1, 1)}
# Mean absolute errors, from the paper's supplement.
PUBLISHED = {
    "[0.5, inf)": [0.0958, 0.0752, 0.0533, 0.0417, 0.0264, 0.0313, 0.0141, 0.0094, 0.0086],
    "[-1, 1]": [0.0869, 0.0730, 0.0584, 0.0306, 0.0334, 0.0228, 0.0192, 0.0124, 0.0097],
}
# The paper's exponents (b, c). It gives none for kernel Bayes' rule.
EXPONENTS = {"uniform": (1 / 2, 1 / 2), "conditional": (1 / 8, 1 / 4), "kernel Bayes": (np.nan, np.nan)}
KERNEL, TARGET = kb.GaussianKernel(1.0), stats.norm(0.5, 1)


def conditional(n: int, rng: np.random.Generator) -> kb.Embedding:
    """Y ~ U[0, 1] and X | Y ~ N(Y, 1), given Y = 0.5."""
    given = rng.random(n)
    return kb.ConditionalEmbedding(given, rng.normal(given), KERNEL, ridge=n**-0.25)(0.5)


def embedding(kind: str, n: int, rng: np.random.Generator) -> kb.Embedding:
    """Three routes to the same target, N(0.5, 1)."""
    if kind == "uniform":
        return kb.Embedding(TARGET.rvs(n, rng))
    if kind == "conditional":
        return conditional(n, rng).normalised()
    states, wide = rng.normal(0, 2, n), kb.GaussianKernel(2.0)
    rule = kb.KernelBayesRule(states, rng.normal(states, 2**0.5), wide, wide, 0.1 / n**0.5, 0.3 / n**0.5)
    return rule(kb.Embedding(rng.normal(0, 2**0.5, n)), 1.0).normalised()


def box_error(found: kb.Embedding, low: float, high: float) -> float:
    return abs(found.probability(low, high) - (TARGET.cdf(high) - TARGET.cdf(low)))


def errors(found: kb.Embedding) -> dict[str, float]:
    """The bandwidth follows Theorem 2 with b = 1/2."""
    density = abs(found.density([0.5])[0] - TARGET.pdf(0.5))
    return {
        "moment": abs(found.moment(2).item() - TARGET.moment(2)),
        "box": box_error(found, -1, 1),
        "density": density,
    }


def bounds(b: float, c: float) -> dict[str, float]:
    """Slopes promised by Corollaries 1 and 2 and Theorem 2 in one dimension; NaN where there is no promise."""
    return {"moment": -b, "box": -(b - 1 + 2 * c) / 3 if b > 1 - 2 * c else np.nan, "density": -2 * b / 5}


options = parse(__doc__, lambda parser: parser.add_argument("--repeats", type=int, default=100))
rng, repeats = np.random.default_rng(options.seed), range(options.repeats)

table = pd.DataFrame({(name, "published"): values for name, values in PUBLISHED.items()}, pd.Index(SIZES, name="n"))
for n in SIZES:
    printed = [conditional(n, rng) for _ in repeats]
    for name, box in BOXES.items():
        table.loc[n, (name, "as printed")] = np.mean([box_error(found, *box) for found in printed])
        table.loc[n, (name, "normalised")] = np.mean([box_error(found.normalised(), *box) for found in printed])
print("Mean absolute error of an interval's probability")
show(table.sort_index(axis=1))
ratios = table.xs("normalised", axis=1, level=1) / table.xs("published", axis=1, level=1)
print(f"Normalised over published: {ratios.min(axis=None):.2f} to {ratios.max(axis=None):.2f}\n")

measured = {
    (kind, n): pd.DataFrame(errors(embedding(kind, n, rng)) for _ in repeats).mean()
    for kind in EXPONENTS
    for n in SIZES[1:]
}
error = xr.DataArray.from_series(pd.DataFrame(measured).T.stack().rename_axis(["weights", "n", "estimate"]))
slope = (
    np.log(error).assign_coords(n=np.log(error["n"])).polyfit("n", 1)["polyfit_coefficients"].sel(degree=1, drop=True)
)
bound = xr.DataArray(
    pd.DataFrame({kind: bounds(*pair) for kind, pair in EXPONENTS.items()}), dims=("estimate", "weights")
)
result = xr.Dataset({"error": error, "slope": slope, "bound": bound})
print("Slope of log error against log n")
show(result[["slope", "bound"]].to_dataframe(["weights", "estimate"]))
result.assign(
    supplement=table.stack([0, 1]).rename_axis(["n_supplement", "interval", "version"]).to_xarray()
).to_netcdf(options.out / "paper.nc")

picture = figure(11, 3.6)
for ax, estimate in zip(picture.subplots(1, 3, sharey=True), ("moment", "box", "density"), strict=True):
    for kind, marker, colour in zip(EXPONENTS, "os^", ("#0072B2", "#E69F00", "#009E73"), strict=True):
        one = result.sel(estimate=estimate, weights=kind)
        ax.loglog(one["n"], one["error"], marker + "-", color=colour, label=f"{kind}, slope {one['slope'].item():.2f}")
        ax.loglog(one["n"], one["error"][0] * (one["n"] / one["n"][0]) ** one["bound"], ":", color=colour)
    ax.set(title=estimate, xlabel="n")
    ax.legend(frameon=False, fontsize="small")
picture.supylabel("mean absolute error (dotted: the bound's slope)", fontsize="medium")
picture.savefig(options.out / "paper.png")
