"""Bearings-only tracking. The readings are angles, and one of them crosses the seam."""

import math

from common import parse, study, tracks

import kbfilter as kb

options = parse(__doc__)
train, test = tracks(kb.simulators.bearings(), options)
angles = dict.fromkeys(train.observations, math.tau)
model = kb.KernelBayesFilter(periodic_observations=angles, rng=options.seed).fit(*train)
study("bearings", model, test, options.out, "track", slice(40))
