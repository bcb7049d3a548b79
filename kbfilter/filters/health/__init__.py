"""Notice a faulty channel from the readings alone, before any filter sees them.

A filter's own innovations cannot tell a bad sensor from a bad belief. The readings often can: a frozen channel repeats
itself, grown noise is rougher than any motion, and a shifted channel disagrees with the channels that predict it.
Each check learns from the training rows what is ordinary, and leaves alone the channels on which it cannot tell.
"""
