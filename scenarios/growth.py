"""A posterior with two modes: the sensor sees only the square of the state."""

from common import parse, study, tracks

import kbfilter as kb

options = parse(__doc__)
train, test = tracks(kb.simulators.growth(), options)
model = kb.KernelBayesFilter(rng=options.seed).fit(*train)
study("growth", model, test, options.out)
