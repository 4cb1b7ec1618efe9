import pytest

from tests.calibration import examples


@pytest.fixture(scope="session")
def digits():
    return examples.digits()


@pytest.fixture(scope="session")
def diabetes():
    return examples.diabetes()
