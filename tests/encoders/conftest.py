from functools import partial

import pytest

from tests.encoders.stored import store_images, store_texts


@pytest.fixture
def texts(project):
    return partial(store_texts, project)


@pytest.fixture
def images(project):
    return partial(store_images, project)
