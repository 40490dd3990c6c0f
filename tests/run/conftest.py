import pytest


@pytest.fixture
def log():
    """What the tools of a test did."""
    return []
