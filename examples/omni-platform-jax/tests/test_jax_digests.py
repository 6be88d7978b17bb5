"""torchax reproduces the digests that are stored in the repository."""

import pytest

from support.exact_cases import TINY_MODELS, digests_of, stored


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_tiny_model_has_its_stored_digests(name, tmp_path):
    assert digests_of(name, tmp_path, platform="jax") == stored(name)
