"""Stochastic volatility, where the state sets only the spread of what is seen."""

from common import parse, study, tracks

import kbfilter as kb

options = parse(__doc__)
train, test = tracks(kb.simulators.volatility(), options)
model = kb.KernelBayesFilter(rng=options.seed).fit(*train)
study("volatility", model, test, options.out, shown=slice(300))
