"""Seeded random cases. These tests also run on a rented GPU, where hypothesis may not be installed."""

import random

import pytest


def drawn(cases, *examples, **choices):
    """Parametrises a test with `examples`, then with `cases` draws from each argument's `choices`."""
    pick = random.Random(0).choice
    draws = [tuple(map(pick, choices.values())) for _ in range(cases)]
    return pytest.mark.parametrize(tuple(choices), [*examples, *draws], ids=str)
