"""fp32 products from bf16 pieces. Without a GPU, fp32 arithmetic on the pieces stands in for its kernel."""

import math

import model_factory
import pytest
import torch
from model_factory import compute_hooked_perplexity, sample_tokens, truncate
from torch.nn import functional

from igl.kernels import matmul, tensor_cores
from igl.models.logit_transform import LogitTransform
from igl.nlp import ContinueFrom, extract_activations, requirement_dimension
from igl.scoring.heads import HalfTiledHead, create_head

DEVICE = (
    "cuda"
    if tensor_cores.is_available(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    else "cpu"
)


@pytest.fixture(autouse=True)
def force_splitting(monkeypatch):
    """igl would not split such small matrices."""
    monkeypatch.setattr(tensor_cores, "get_bf16_speedup", lambda device: math.inf)
    monkeypatch.setattr(tensor_cores, "_MIN_WIDTH", 1)
    monkeypatch.setattr(tensor_cores, "_MIN_ROWS", 1)
    monkeypatch.setattr(matmul, "is_onednn_enabled", lambda: False)
    if DEVICE == "cpu":
        monkeypatch.setattr(tensor_cores, "multiply_half", lambda x, weight: x.float() @ weight.float().T)


@pytest.mark.parametrize("layout", [lambda w: w, lambda w: w.T.contiguous().T])
@pytest.mark.parametrize("saved_as, products", [(torch.bfloat16, 3), (torch.float16, 5), (torch.float32, 6)])
def test_a_split_product_is_as_close_as_one_in_fp32(saved_as, products, layout):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in ((2, 40, 100), (211, 100), (211,)))
    x, weight = x * torch.logspace(-3, 3, 100, device=DEVICE), weight.to(saved_as).float()
    packed = matmul.pack_weight(layout(weight))
    assert len(packed.pairs) == products
    expected = functional.linear(x.double(), weight.double(), bias.double())
    assert (matmul.linear(x, packed, bias) - expected).norm() < 5e-7 * expected.norm()
    with pytest.raises(RuntimeError, match="gradient"):
        matmul.linear(x.requires_grad_(), packed)


def test_the_error_does_not_grow_with_the_width():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 512, 28672, device=DEVICE)
    expected = x.double() @ weight.double().T
    assert (matmul.linear(x, matmul.pack_weight(weight)) - expected).norm() < 5e-6 * expected.norm()


def test_a_card_with_fast_fp32_splits_only_where_faster(monkeypatch):
    monkeypatch.setattr(tensor_cores, "get_bf16_speedup", lambda device: 6)
    weight = torch.randn(8, 8, device=DEVICE)
    assert matmul.pack_weight(weight) is weight
    assert isinstance(matmul.pack_weight(weight.bfloat16().float()), tensor_cores.SplitWeight)


@pytest.mark.parametrize("name", sorted(model_factory.EXACT))
def test_split_weights_change_no_result(name):
    model, ids = model_factory.build(name), sample_tokens(96)
    expected = compute_hooked_perplexity(model, ids.view(3, 32)[:2], 1, lambda states: truncate(states, 24))
    acts = extract_activations(model.to(DEVICE), ids, layer=1, ctx=32, n_eval_chunks=2)
    report = requirement_dimension(
        {"truncate": truncate}, ContinueFrom(model, 1), acts.eval_batches, grid=[24], input_ids=acts.eval_ids
    )
    assert report.curves["truncate"][24] == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_head_scores_as_one_in_fp64(dtype):
    torch.manual_seed(0)
    module = torch.nn.Linear(64, 17000, device=DEVICE, dtype=dtype)
    module.weight += 0.2  # a mean row, which the head takes off
    before = (torch.randn(50, 64, device=DEVICE) * 8 + 1).to(dtype).float()
    after, targets = (
        (before + torch.randn_like(before)).to(dtype).float(),
        torch.arange(50, device=DEVICE) * 340,
    )
    log_p, log_q = (
        (0.7 * functional.linear(x.double(), module.weight.double(), module.bias.double())).log_softmax(-1)
        for x in (before, after)
    )
    expected = [
        functional.nll_loss(log_q, targets, reduction="none"),
        (log_p.exp() * (log_p - log_q)).sum(1),
        (log_p.argmax(1) == log_q.argmax(1)).double(),
    ]
    head = create_head(module, LogitTransform(0.7), 64, False)
    assert isinstance(head, HalfTiledHead)
    # A cache may have been prepared by the other head.
    for source in (head, create_head(module.float(), LogitTransform(0.7), 64, False)):
        scores = head.score(after, targets, source.score_intact(before, targets))
        torch.testing.assert_close(scores.double(), torch.stack(expected, 1), atol=3e-5, rtol=0)
