"""What the models of this process are given."""

from contextlib import contextmanager
from unittest import mock

from embedding_assets.compute.inference import Inference
from embedding_assets.stages.models import Models
from tests.kit.project import computed


@contextmanager
def model_inputs():
    """A list that gains a fingerprint and a digest for each input that reaches a model."""
    seen, load, run = [], Models.load, Inference.run

    def labelled(models, name, *rest):
        inference = load(models, name, *rest)
        inference.fingerprint = models.fingerprint(name)
        return inference

    def watched(inference, inputs, *rest):
        def noted():
            for digest, prepared in inputs:
                seen.append((inference.fingerprint, digest))
                yield digest, prepared

        return run(inference, noted(), *rest)

    with mock.patch.object(Models, "load", labelled), mock.patch.object(Inference, "run", watched):
        yield seen


def run_without_a_model(project):
    """`plan` has to say so first."""
    assert set(computed(project.plan()).values()) == {0}
    with mock.patch.object(Models, "load", side_effect=AssertionError("A model was loaded.")):
        result = project.run()
    assert set(computed(result).values()) == {0}
    return result
