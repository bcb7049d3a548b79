"""Decode a position from the sparse spike counts of 30 place cells."""

from common import parse, study, tracks

import kbfilter as kb

options = parse(__doc__)
train, test = tracks(kb.simulators.spikes(), options)
model = kb.KernelBayesFilter(rng=options.seed).fit(*train)
study("spikes", model, test, options.out, "track", slice(60))
