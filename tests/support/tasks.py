"""Compares the outputs of tasks, which are nested lists and dicts."""

import numpy as np
from PIL import Image


def assert_same_output(actual, expected, tolerance=1e-4):
    """Texts and whole numbers must be equal, and fractions close."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert_same_output(actual[name], value, tolerance)
    elif isinstance(expected, list | tuple) and not (expected and isinstance(expected[0], float)):
        assert len(actual) == len(expected)
        for own, other in zip(actual, expected, strict=True):
            assert_same_output(own, other, tolerance)
    elif isinstance(expected, Image.Image):
        assert np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max() <= 1
    elif isinstance(expected, str | int | np.integer | None):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)
