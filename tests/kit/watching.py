"""What the models of this process are given."""

from contextlib import contextmanager
from unittest import mock

from embedding_assets.serving.models import Models
from tests.kit.project import computed


@contextmanager
def model_inputs():
    """A list that gains a fingerprint and a digest for each input that reaches a model."""
    seen, encode = [], Models.encode

    def watched(models, name, requests, *rest):
        def noted():
            for request in requests:
                seen.extend((models.fingerprint(name), item.digest) for item, _ in request)
                yield request

        return encode(models, name, noted(), *rest)

    with mock.patch.object(Models, "encode", watched):
        yield seen


def run_without_a_model(project):
    """`plan` has to say so first."""
    assert set(computed(project.plan()).values()) == {0}
    with mock.patch.object(Models, "load", side_effect=AssertionError("A model was loaded.")):
        result = project.run()
    assert set(computed(result).values()) == {0}
    return result
