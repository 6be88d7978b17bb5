"""Ranks are the workers that compute one stage of a model together, each on its own device."""
