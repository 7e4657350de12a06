import math
from functools import partial

import pytest
from hypothesis import settings

from graphs import residual_net
from projects import Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def every_folder_is_tiny():
    """Folders are timed briefly, and a busy machine cannot cause a warning that one is slow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantline.runtime.wall_timing.NOTICEABLE_MS", math.inf)
        yield


@pytest.fixture
def project(tmp_path):
    return partial(Project, tmp_path)


@pytest.fixture
def bpu(project):
    def make(model=None, **keys):
        return project(model or residual_net(), **{"march": "bayes-e"} | keys)

    return make


@pytest.fixture
def unmended(monkeypatch):
    """`effort: fast` without equalization and its check, so that a planted fault stays."""
    monkeypatch.setattr("quantline.search.fast.by_structure", lambda *_: ())
    monkeypatch.setattr("quantline.search.thresholds.FAST_AIM_DB", -1000)
