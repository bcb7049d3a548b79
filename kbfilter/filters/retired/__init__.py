"""Filters that no fit builds, and that files of format 1 hold. Importing them makes their tags known."""

from kbfilter.filters.retired import history as history
from kbfilter.filters.retired import whitening as whitening
