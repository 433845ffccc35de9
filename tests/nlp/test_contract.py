"""The contract of `igl.nlp`, and its arguments."""

import copy
import math
import subprocess
import sys

import model_factory
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_factory import WIDTH, sample_tokens, truncate
from torch.nn import functional

from igl import IGLConfigError
from igl.arms import PCA, FitData
from igl.config.site import Site
from igl.models.memory import Batcher
from igl.nlp import ContinueFrom, extract_activations, requirement_dimension, resolve_head, search_dimension
from igl.scoring.backends import Example, ModelBackend, ScoringModel
from igl.scoring.bottleneck import Bottleneck, Projection
from igl.scoring.heads import RowHead, TiledHead
from igl.scoring.scorer import Scorer

MODEL = model_factory.build("gpt2")
IDS = sample_tokens(12 * 32 + 5)
IDS[::32] = torch.arange(10, 23)  # so that no two positions have the same states
SMALL = {"layer": 1, "ctx": 32, "n_eval_chunks": 3, "n_fit": 100}
ACTS = extract_activations(MODEL, IDS, **SMALL)
HEAD = ContinueFrom(MODEL, 1)
property_settings = settings(max_examples=15, deadline=None, derandomize=True, database=None)
for_each_backend = pytest.mark.parametrize(
    "head", [HEAD, lambda states: HEAD(states)], ids=["igl", "callable"]
)


@torch.no_grad()
def compute_hidden_states(ids, layer):
    return copy.deepcopy(MODEL)(
        ids[: len(ids) // 32 * 32].view(-1, 32), output_hidden_states=True
    ).hidden_states[layer + 1]


@pytest.mark.parametrize("layer", [0, 3])
def test_states_are_the_models_hidden_states(layer):
    acts, states = (
        extract_activations(MODEL, IDS, **{**SMALL, "layer": layer}, seed=7),
        compute_hidden_states(IDS, layer),
    )
    drawn = torch.randperm(9 * 32, generator=torch.Generator().manual_seed(7))[:100]
    torch.testing.assert_close(acts.fit, states[3:].flatten(0, 1)[drawn], atol=1e-4, rtol=0)
    assert len(acts.eval_batches) == 3 and (acts.layer, acts.ctx) == (layer, 32)
    for index, (batch, targets) in enumerate(acts.eval_batches):
        torch.testing.assert_close(batch, states[index, :-1], atol=1e-4, rtol=0)
        assert torch.equal(targets, IDS[index * 32 + 1 : index * 32 + 32])


@property_settings
@given(n_eval=st.integers(1, 11), n_fit=st.integers(1, 500), keep=st.integers(0, 5), seed=st.integers(0, 99))
def test_the_splits_are_disjoint(n_eval, n_fit, keep, seed):
    acts = extract_activations(
        MODEL, IDS, layer=2, ctx=32, n_eval_chunks=n_eval, n_fit=n_fit, seed=seed, keep_first=keep
    )
    distances, sources = torch.cdist(
        acts.fit.double(), compute_hidden_states(IDS, 2)[n_eval:, keep:].flatten(0, 1).double()
    ).min(1)
    assert distances.max() < 1e-3
    assert len(sources.unique()) == len(acts.fit) == min(n_fit, (12 - n_eval) * (32 - keep))


@pytest.mark.parametrize("ids", [IDS.tolist(), IDS.numpy(), IDS.int(), IDS.numpy().astype(np.uint16)])
def test_ids_of_any_integer_type(ids):
    assert torch.equal(extract_activations(MODEL, ids, **SMALL).fit, ACTS.fit)


def test_editing_the_ids_later_changes_nothing():
    ids = IDS.clone()
    acts = extract_activations(MODEL, ids, **SMALL)
    ids.zero_()
    assert torch.equal(acts.eval_batches[0][1], IDS[1:32]) and torch.equal(acts.fit_ids[0], IDS[96:128])


@pytest.mark.parametrize(
    ("ids", "changes", "cause"),
    [
        (IDS.expand(2, -1), {}, "1-D"),
        (IDS[:127], {}, "127 tokens"),
        (IDS.float(), {}, "integers"),
        (IDS + 100, {}, "vocabulary"),
        (IDS - 100, {}, "vocabulary"),
        (IDS, {"layer": -1}, "layer"),
        (IDS, {"layer": 4}, "layer"),
        (IDS, {"ctx": 1}, "ctx"),
        (IDS, {"ctx": 257}, "256 positions"),
        (IDS, {"n_fit": 0}, "n_fit"),
        (IDS, {"n_eval_chunks": 0}, "n_eval_chunks"),
    ],
)
def test_bad_extraction_arguments(ids, changes, cause):
    with pytest.raises(IGLConfigError, match=cause):
        extract_activations(MODEL, ids, **{**SMALL, **changes})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({"grid": grid}, "grid") for grid in ([], [8, 8], [16, 8])),
        *(({"grid": [k]}, "must be an integer") for k in (0, WIDTH + 1, 2.5)),
        *(({"tolerances": [t]}, "tolerance") for t in (0.05, math.nan)),
        ({"batches": []}, "empty"),
        ({"batches": [(torch.zeros(4, WIDTH), torch.full((4,), 500))]}, "vocabulary"),
        ({"batches": [(torch.zeros(4, WIDTH), torch.zeros(3, dtype=torch.long))]}, "batch 0"),
        ({"projectors": {"bad": lambda s, k: s * math.nan}}, "'bad' at k=8.*NaN"),
        ({"projectors": {"bad": lambda s, k: s[:1]}}, "'bad' at k=8.*shape"),
    ],
)
@for_each_backend
def test_bad_measurement_arguments(head, changes, cause):
    arguments = {
        "projectors": {"truncate": truncate},
        "head": head,
        "batches": ACTS.eval_batches,
        "grid": [8],
    }
    with pytest.raises(IGLConfigError, match=cause):
        requirement_dimension(**{**arguments, **changes})


@for_each_backend
def test_intact_perplexity_is_the_models_own_loss(head):
    report = requirement_dimension(
        {"truncate": truncate}, head, iter(ACTS.eval_batches), grid=np.array([1, WIDTH])
    )
    chunks = IDS[:96].view(3, 32)
    assert report.intact_perplexity == pytest.approx(MODEL(chunks, labels=chunks).loss.exp().item(), rel=1e-5)
    assert report.curves["truncate"][WIDTH] == report.intact_perplexity
    assert all(type(k) is int for k in report.curves["truncate"])


def test_required_is_the_smallest_k_within_the_tolerance():
    states, targets = 8 * torch.eye(4), torch.arange(4)
    report = requirement_dimension(
        {"truncate": truncate}, lambda s: s, [(states, targets)], grid=[1, 2, 3], tolerances=[1.1, 1.5, 2.1]
    )
    assert report.required == {
        "truncate": {1.1: None, 1.5: 3, 2.1: 2}
    }  # each lost token costs a factor of 4 ** 0.25


@for_each_backend
def test_ignored_targets_and_unequal_batches_are_weighted_by_tokens(head):
    (first, early), (second, late) = ACTS.eval_batches[:2]
    batches = [(first[:5], early[:5]), (second, late.masked_fill(torch.arange(31) % 3 == 0, -100))]
    loss = functional.cross_entropy(
        torch.cat([HEAD(s) for s, _ in batches]), torch.cat([t for _, t in batches])
    )
    report = requirement_dimension({}, head, batches, grid=[8])
    assert report.intact_perplexity == pytest.approx(loss.exp().item(), rel=1e-5)


@for_each_backend
def test_projectors_get_a_copy_of_each_batch_in_order(head):
    observed, buffer = [], torch.empty(31, WIDTH)

    def project_in_place(states, k):
        observed.append(states.clone())
        states[:, k:] = 0
        return buffer.copy_(states)

    report = requirement_dimension(
        {"careless": project_in_place, "truncate": truncate}, head, ACTS.eval_batches, grid=[8, 32]
    )
    assert report.curves["careless"] == report.curves["truncate"]
    assert torch.equal(torch.stack(observed), torch.stack([states for states, _ in ACTS.eval_batches] * 2))


def test_keep_first_leaves_leading_positions_alone():
    report = requirement_dimension({"truncate": truncate}, HEAD, ACTS.eval_batches, grid=[8], keep_first=3)
    expected = model_factory.compute_hooked_perplexity(
        MODEL, ACTS.eval_ids, 1, lambda s: torch.cat([s[:3], truncate(s[3:], 8)])
    )
    assert report.curves["truncate"][8] == pytest.approx(expected, rel=1e-5)


def test_search_agrees_with_the_dense_grid():
    torch.manual_seed(0)
    ids = MODEL.generate(IDS[:24, None], do_sample=True, top_k=0, min_length=64, max_length=64).flatten()
    acts = extract_activations(MODEL, ids, layer=1, ctx=64)
    arguments = ({"pca": model_factory.fit_svd_projector(acts.fit)}, HEAD, acts.eval_batches)
    dense, found = (
        requirement_dimension(*arguments, grid=range(2, 65, 2)),
        search_dimension(*arguments, step=2),
    )
    assert found.required == dense.required
    assert found.curves["pca"].items() <= dense.curves["pca"].items() and len(found.curves["pca"]) < 14


@property_settings
@given(
    tile=st.integers(1, 300),
    rows=st.integers(1, 40),
    scale=st.sampled_from([1.0, 0.0625]),
    has_bias=st.booleans(),
)
def test_tiled_scores_equal_full_logits_at_any_tile_size(tile, rows, scale, has_bias):
    torch.manual_seed(0)
    weight, bias = torch.randn(211, 16) + 30, torch.randn(211) if has_bias else None
    inputs, targets = torch.randn(33, 16) + 2, torch.randint(211, (33,))
    moved = inputs + 0.5 * torch.randn(33, 16)

    def logits(h):
        return scale * functional.linear(h.double(), weight.double(), None if bias is None else bias.double())

    log_p, log_q = logits(inputs).log_softmax(-1), logits(moved).log_softmax(-1)
    kl = functional.kl_div(log_q, log_p, log_target=True, reduction="none").sum(1)
    expected = torch.stack([-log_q[range(33), targets], kl, log_p.argmax(1) == log_q.argmax(1)], 1)
    for head in (TiledHead(weight, bias, scale, False, tile_size=tile), RowHead(logits, inputs.device, 211)):
        head.batcher.size = rows
        scores = head.score(moved, targets, head.score_intact(inputs, targets))
        torch.testing.assert_close(scores.double(), expected, atol=5e-5, rtol=0)


@property_settings
@given(batch=st.integers(1, 200), group=st.integers(1, 200))
def test_no_result_depends_on_the_batch_size(batch, group):
    backend = ModelBackend(ScoringModel(HEAD.structure), Site(1))
    scorer = Scorer(backend, Site(1), [Example(*pair, slice(None)) for pair in ACTS.eval_batches])
    bottleneck = Bottleneck({Site(1): Projection(truncate, 16, "truncate")})
    expected = scorer.score(bottleneck).nll
    backend.scoring_model.model.batcher.size, scorer.group_tokens = batch, group
    assert scorer.score(bottleneck).nll == pytest.approx(expected, rel=1e-6)


@torch.no_grad()
def test_bottleneck_of_two_sites_with_a_sparse_selection_matches_plain_hooks():
    positions, ks = torch.tensor([1, 2, 7, 20]), {1: 40, 2: 24}
    examples = [Example(*pair, positions) for pair in ACTS.eval_batches]
    scorer = Scorer(ModelBackend(ScoringModel(HEAD.structure), Site(1)), Site(1), examples)
    scores = scorer.score(Bottleneck({Site(layer): Projection(truncate, k, "") for layer, k in ks.items()}))
    oracle = copy.deepcopy(MODEL)
    for layer, k in ks.items():
        mask = torch.ones(32, WIDTH)
        mask[positions, k:] = 0
        oracle.transformer.h[layer].register_forward_hook(lambda _m, _a, states, mask=mask: states * mask)
    assert sum(scores.nll) / 93 == pytest.approx(
        oracle(ACTS.eval_ids, labels=ACTS.eval_ids).loss.item(), rel=1e-5
    )


def test_batches_halve_when_memory_runs_out():
    def work(rows):
        count = rows.stop - rows.start
        torch.empty(2**60 if count > 3 else 1, dtype=torch.uint8)
        return list(range(rows.start, rows.stop))

    assert list(Batcher(16).map(work, 9)) == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]


def test_fast_precision_is_exact_where_bf16_would_be_emulated(monkeypatch):
    monkeypatch.setattr("igl.kernels.matmul.has_fast_bf16", lambda device: False)
    exact, fast = (
        requirement_dimension({"truncate": truncate}, HEAD, ACTS.eval_batches, grid=[8], precision=precision)
        for precision in ("exact", "fast")
    )
    assert fast.curves == exact.curves and fast.precision_error == 0


@pytest.mark.parametrize("keep_first", [0, 2])
def test_last_layer_heads_match_a_plain_callable(keep_first):
    model = model_factory.build("llama")
    head = ContinueFrom(model, HEAD.n_blocks - 1)
    acts = extract_activations(model, sample_tokens(640), layer=head.layer, ctx=128, n_eval_chunks=3)
    arm, options = PCA().fit(FitData(acts.fit)), {"grid": [1, 8, 40], "keep_first": keep_first}
    expected = requirement_dimension({"pca": arm}, lambda states: head(states), acts.eval_batches, **options)
    for closure in (head, resolve_head(model)):
        report = requirement_dimension({"pca": arm}, closure, acts.eval_batches, **options)
        assert report.curves["pca"] == pytest.approx(expected.curves["pca"], rel=1e-5)


def test_fast_precision_records_its_error(bf16):
    exact, fast = (
        requirement_dimension(
            {"truncate": truncate}, HEAD, ACTS.eval_batches, grid=[WIDTH], precision=precision
        )
        for precision in ("exact", "fast")
    )
    assert exact.precision_error is None and fast.curves["truncate"][WIDTH] == fast.intact_perplexity
    assert fast.precision_error == pytest.approx(
        abs(fast.intact_perplexity / exact.intact_perplexity - 1), rel=1e-3
    )
    assert 0 < fast.precision_error < 0.01
    tight = [1 + 5 * fast.precision_error]
    with pytest.raises(IGLConfigError, match="precision=exact"):
        requirement_dimension({}, HEAD, ACTS.eval_batches, grid=[8], precision="fast", tolerances=tight)


def test_resolve_head_finds_a_norm_that_is_still_to_apply():
    model = model_factory.build("llama")
    assert resolve_head(model).post_norm and resolve_head(model).norm is None
    model.config.tie_last_hidden_states = False
    closure, output = resolve_head(model), model(IDS[None, :32], output_hidden_states=True)
    assert not closure.post_norm and closure.norm is model.model.norm and closure.lm_head is model.lm_head
    states = output.hidden_states[-1].detach()
    torch.testing.assert_close(closure(states), output.logits)
    torch.testing.assert_close(ContinueFrom(model, 3)(states[0]), output.logits[0])


def test_without_transformers_the_import_says_what_to_install():
    code = "import sys; sys.modules['transformers'] = None; import igl.nlp.closures"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "IGLDependencyError" in error and "pip install" in error and "[nlp]" in error
