"""Which tests `sh tests/run` leaves to --all."""

import pytest


def seeds(count):
    """For a slow test on random input. Only the first is among the ordinary tests."""
    return [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, count))]
