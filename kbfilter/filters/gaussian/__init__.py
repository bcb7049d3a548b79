"""Gaussian atoms, also known as the Gaussian sum filter (Alspach and Sorenson 1972).

Point atoms starve where the state is wide, slow or tightly observed. A Gaussian atom covers a whole neighbourhood.
The model is linearised across each atom by sigma points, so each moves and updates as in a Kalman filter, and its
weight follows its likelihood. An atom splits where the model curves within its spread, and atoms that come together
merge. That keeps several modes in any dimension, with no sampling noise, and the result is already a density.

With K atoms of n coordinates, of which the model sees w, and c channels present, a step costs 2K(2w + 1)
evaluations of the model and O(K n² (c + w)) of algebra.
"""
