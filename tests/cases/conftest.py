import numpy as np
import pytest

from tests.cases.sessions import assert_runs, model_for


@pytest.fixture(params=["fixed", pytest.param("symbolic", marks=pytest.mark.slow)])
def expect(request):
    """Asserts that some nodes turn these feeds into these outputs, with either kind of size."""

    def expect(nodes, feeds, outputs, **rest):
        feeds = {name: np.asarray(feed) for name, feed in feeds.items()}
        proto = model_for(nodes, feeds, outputs, symbolic=request.param == "symbolic", **rest)
        assert_runs(proto, (feeds, outputs))

    return expect
