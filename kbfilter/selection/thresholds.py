"""Every threshold of selection, with its reason. Scores are mean log densities at held-out states, in nats a row."""

WORTHWHILE = 0.015
"""A pattern in the residuals that explains less than this cannot pay for the memory that would model it."""

STEP_GAIN = 0.01
"""The search moves to a neighbour only for this much, which is about the noise in the difference of two scores."""

CLOSE = 0.03
"""On Markov data a family's first guess is near its best, so one that trails the leader by more is not searched."""

IN_REACH = 0.25
"""On other data a first guess can be this far from the family's best. Sketches that trail by more stay sketches."""

HOPELESS = 0.5
"""A candidate that trails by more earns no share worth having. Folds differ, so on fewer of them the limit is wider."""

DOUBLING_PRICES = (0.01, 0.04)
"""What a member must gain to be worth doubling the time of a step: on Markov data, and on other data, where so small a
held-out gain does not carry over to new runs."""

AFFORDABLE = 400.0
"""On other data no member is exact, and atoms beyond what so many microseconds a row pay for add nothing to the mix.
Particles are not tried where the fewest that are of use cost twice this."""

MOST_MEMBERS = 4
"""A fifth member has never gained its price."""

MEMBER_PRICE = 0.01
"""On Markov data one member is nearly exact, so a second that gains less is fitting the held-out rows."""

WIDTH_PRICE = 0.008
"""The same for calibrating its widths, which also makes every density several times larger."""

ERROR_WEIGHT = 0.75
"""On other data, a mean whose squared error is 1% less is worth this many hundredths of a nat, in one coordinate."""

FRESH_ERROR = 0.5
"""Each member is taken to make this much more squared error on a new run, in a way of its own. It favours averages."""

FINEST_DETAIL = 0.1
"""In weighing members, a density narrower than this share of the best mean's error earns nothing more."""

JOINT_MARGINS = (0.05, 1.0)
"""What a joint embedding must gain over the ordinary sensor, in the density of the observation: on Markov data, and on
other data, where it also gains by describing errors that memory explains better."""

MOST_CLASSES, LEAST_VISITS = 32, 10
"""Values that were not declared count as classes if there are no more, with so many rows each on average."""

AVERAGING_GAIN = 0.08
"""The share of the squared error that averaging two means must remove, for data that looked Markov to be mixed too."""
