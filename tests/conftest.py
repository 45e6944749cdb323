import os

import pytest
from hypothesis import HealthCheck, settings

from adapter.core import registry

# Seeded, so that a failure repeats. EXAMPLES=2000 searches further.
settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("EXAMPLES", "100")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def fresh_plans():
    """For a test that changes how plans are made."""
    registry._forget()
    yield
    registry._forget()
