"""Which tests `sh tests/run` leaves to --all."""

import pytest


def long(value):
    """A further case of a slow test."""
    return pytest.param(value, marks=pytest.mark.long)


def seeds(count):
    """For a slow test on random input. Only the first is among the ordinary tests."""
    return [0, *map(long, range(1, count))]
