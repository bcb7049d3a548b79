"""Position fixes with odometry, tested ten kilometres from anywhere that the vehicle drove in training."""

import math

from common import parse, study, tracks

import kbfilter as kb

options = parse(__doc__)
train, test = tracks(kb.simulators.odometry(), options)
test = test._replace(states=test.states + [10_000, 0, 0], observations=test.observations + [10_000, 0])  # noqa: RUF005
model = kb.KernelBayesFilter(periodic={"heading": math.tau}, rng=options.seed).fit(*train)
study("odometry", model, test, options.out, "track", slice(40, 140))
