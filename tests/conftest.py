import contextlib
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault(
    "TILESTEP_CACHE", os.path.join(tempfile.gettempdir(), f"tilestep-tests-{os.environ.get('USER', '')}")
)
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["interpreter", "cpu"])
def backend(request):
    """Runs the test once on each back end."""
    import tilestep as ts

    with ts.interpreted() if request.param == "interpreter" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def threads():
    """`ts.set_num_threads`, undone after the test."""
    import tilestep as ts

    before = ts.get_num_threads()
    yield ts.set_num_threads
    ts.set_num_threads(before)
