"""Kernel selection, the Fisher metric and the differentiable KL, against plain autograd."""

import model_factory
import pytest
import torch
from torch.nn import functional

from igl.kernels import matmul
from igl.nlp import ChunkKL, ContinueFrom, fisher_metric

# Wide enough for oneDNN to take the layers.
WIDE = {"gpt2": {"n_embd": 256}, "gemma2": {"hidden_size": 256, "intermediate_size": 256}}


@pytest.fixture(autouse=True, params=["0", "1"])
def select_kernel(request, monkeypatch):
    monkeypatch.setenv("IGL_ONEDNN", request.param)
    matmul.is_onednn_enabled.cache_clear()
    yield
    matmul.is_onednn_enabled.cache_clear()


def compute_hooked_logits(model, ids, layer, edit):
    with model_factory.get_blocks(model)[layer].register_forward_hook(
        lambda m, a, states: edit(states[0])[None]
    ):
        return model(ids[None]).logits[0]


@pytest.mark.parametrize(
    "layout", [lambda w: w, lambda w: w.T.contiguous().T, lambda w: w.repeat(1, 2)[:, :300]]
)
def test_linear_and_its_gradients(layout):
    torch.manual_seed(0)
    arguments = [torch.randn(shape, requires_grad=True) for shape in ((2, 9, 300), (400, 300), (400,))]
    x, weight, bias = arguments
    actual, expected = matmul.linear(x, layout(weight), bias), functional.linear(x, weight, bias)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    gradients = [torch.autograd.grad(y, arguments, upstream) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", WIDE)
def test_kl_and_its_gradient(name):
    model, ids = model_factory.build(name, **WIDE[name]), model_factory.sample_tokens(48)
    gain = torch.full((256,), 0.7, requires_grad=True)
    log_p = model(ids[None]).logits[0].log_softmax(-1).detach()
    log_q = compute_hooked_logits(model, ids, 1, lambda s: torch.cat([s[:1], s[1:] * gain])).log_softmax(-1)
    expected = functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    kl = ChunkKL(model, ids[None], layer=1, keep_first=1)
    actual = kl(0, lambda s: s * gain)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, gain)[0] for y in (actual, expected)), rtol=1e-2, atol=1e-5
    )
    with torch.no_grad():
        torch.testing.assert_close(kl(0, lambda s: s * gain), actual)


def test_continue_from_passes_the_models_gradient():
    model, ids = model_factory.build("gpt2", **WIDE["gpt2"]), model_factory.sample_tokens(48)
    states = model_factory.run_hooked_forward(model, ids, 0)[0].requires_grad_()
    outputs = (ContinueFrom(model, 0)(states), compute_hooked_logits(model, ids, 0, lambda _: states))
    gradients = [torch.autograd.grad(functional.cross_entropy(y, ids), states)[0] for y in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-6)


def test_fisher_metric_is_the_expected_outer_product():
    model, ids = model_factory.build("llama"), model_factory.sample_tokens(3)
    states = model_factory.run_hooked_forward(model, ids, 1)[0].requires_grad_()

    def log_probabilities(s):
        return compute_hooked_logits(model, ids, 1, lambda _: s).log_softmax(-1)

    # Labels are drawn independently, so the expectation is a sum over every position and label.
    jacobian = torch.autograd.functional.jacobian(log_probabilities, states, vectorize=True)[:, :, 1:]
    expected = torch.einsum("tv,tvsc,tvsd->cd", log_probabilities(states).exp(), jacobian, jacobian) / 2
    actual = fisher_metric(model, ids.repeat(800, 1), layer=1, keep_first=1)
    assert (actual - expected).norm() < 0.2 * expected.norm()
    assert actual.trace().item() == pytest.approx(expected.trace().item(), rel=0.08)
