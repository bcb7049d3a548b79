"""Indoor localisation from a loose survey of fingerprints and known odometry. Halfway, the robot is kidnapped."""

import numpy as np
import pandas as pd
from common import parse, study

import kbfilter as kb
from kbfilter.simulators import Track

options = parse(__doc__)
rng, building = np.random.default_rng(options.seed), kb.simulators.terrain(channels=6)
spots = pd.DataFrame(rng.uniform(-7, 7, (options.rows, 2)), columns=["east", "north"])
fingerprints = pd.DataFrame(building.sensor.sense(spots.to_numpy(), rng)).add_prefix("sensor")

odometry = kb.GaussianModel(lambda states, control: states + control, 0.15**2, controls=2)
model = kb.KernelBayesFilter(transition=odometry, rng=options.seed).fit(spots, fingerprints, ordered=False)

half = options.rows // 4
legs = [building.simulate(half, rng) for _ in range(2)]
walk = Track(*(pd.concat(parts, ignore_index=True) for parts in zip(*legs, strict=True)))
posterior = study("indoor", model, walk, options.out, shown=slice(max(half - 40, 0), half + 40))
errors = np.linalg.norm(posterior.mean() - walk.states, axis=1)[half:]
jump = np.linalg.norm(legs[1].states.iloc[0] - legs[0].states.iloc[-1])
print(f"Carried {jump:.1f} units at row {half}; within 0.5 of the truth again {np.argmax(errors < 0.5)} rows later.")
