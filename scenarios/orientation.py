"""Orientation from an accelerometer and a magnetometer, with a gyroscope as the control. Rotation is learned."""

from common import parse, study, tracks

import kbfilter as kb

options = parse(__doc__)
train, test = tracks(kb.simulators.orientation(), options)
study("orientation", kb.KernelBayesFilter(rng=options.seed).fit(*train), test, options.out)
