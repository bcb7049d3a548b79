"""Two hidden coordinates of the chaotic Lorenz-63 system, from noisy readings of the third."""

from common import parse, study, tracks

import kbfilter as kb

options = parse(__doc__)
train, test = tracks(kb.simulators.lorenz(), options)
model = kb.KernelBayesFilter(rng=options.seed).fit(*train)
study("lorenz", model, test, options.out)
