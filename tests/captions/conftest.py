import pytest

from tests.captions.album import make_album


@pytest.fixture
def album(project):
    return make_album(project)
