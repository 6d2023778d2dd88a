"""Short ways to put the `exhaustive` mark on a test's parameters."""

import pytest


def exhaustive_row(*values, except_on=None):
    """Return a row of parameters that runs only with --exhaustive, except on the engine that is named."""
    return pytest.param(*values, marks=pytest.mark.exhaustive(except_on=except_on))


def exhaustive_except(values, *by_default):
    """Return the values of one parameter, of which all but those named run only with --exhaustive."""
    assert set(by_default) <= set(values)
    return [value if value in by_default else exhaustive_row(value) for value in values]
