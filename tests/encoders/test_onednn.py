"""The oneDNN linear layer, whatever the processor that runs the tests."""

import pytest
import torch

from embedding_assets.compute.device import Device
from embedding_assets.encoders.models import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch):
    monkeypatch.setattr(onednn, "_is_faster_here", lambda: True)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.transpose(0, 1),
        lambda x: x[:, 0],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x.reshape(7, 10, 9, 24),
        lambda x: x[0, 0],
        lambda x: x[:0],
    ],
    ids=["plain", "transposed", "strided", "expanded", "4-d", "1-d", "empty"],
)
@torch.inference_mode()
def test_it_gives_the_float64_product_for_any_layout(view, bias):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(24, 40, bias), view(torch.randn(70, 9, 24))
    expected = inputs.double() @ layer.weight.double().T + (layer.bias if bias else 0)
    onednn.speed_up_linear_layers(layer, Device.choose("cpu", "float32"))
    assert type(layer) is not torch.nn.Linear
    torch.testing.assert_close(layer(inputs), expected.float(), rtol=0, atol=1e-5)


def test_a_models_own_kind_of_linear_layer_keeps_its_arithmetic():
    class Doubling(torch.nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    layer, inputs = Doubling(8, 8), torch.randn(100, 8)
    expected = layer(inputs)
    onednn.speed_up_linear_layers(layer, Device.choose("cpu", "float32"))
    assert torch.equal(layer(inputs), expected)
