import pytest

from support.ranks import RankPool


@pytest.fixture(scope="module")
def two():
    pool = RankPool(2)
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def fixed_weights(tmp_path_factory):
    return tmp_path_factory.mktemp("fixed_weights")


@pytest.fixture
def four(two):
    two.close()  # a process is in one group at a time
    pool = RankPool(4)
    yield pool
    pool.close()
