"""Every family matches its own hooked forward at every layer, or is refused."""

import model_factory
import pytest
import torch
from model_factory import CTX, LAYERS, compute_hooked_perplexity, run_hooked_forward, sample_tokens, truncate

from igl import IGLConfigError
from igl.nlp import ContinueFrom, extract_activations, patched, requirement_dimension, resolve_head


def perturb(states):
    return states + 0.3 * states.std() * torch.randn(states.shape, generator=torch.Generator().manual_seed(1))


@pytest.fixture(
    scope="module", params=[(n, a) for n in model_factory.EXACT for a in ("eager", "sdpa")], ids="-".join
)
def model(request):
    try:
        return model_factory.build(*request.param)
    except ValueError as error:
        assert request.param[1] == "sdpa", error
        return model_factory.build(request.param[0])  # the family has no such attention: take its default


def test_logits_match_the_hooked_forward(model):
    ids = sample_tokens(CTX)
    for layer in range(LAYERS):
        head = ContinueFrom(model, layer)
        given = ids if head.needs_ids else None
        for edit in (lambda states: states, perturb):
            states, expected = run_hooked_forward(model, ids, layer, edit)
            torch.testing.assert_close(head(edit(states), given), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(resolve_head(model)(perturb(states)), expected, atol=1e-4, rtol=0)


def test_perplexity_matches_the_hooked_forward(model):
    ids = sample_tokens(3 * CTX)
    chunks = ids.view(3, CTX)[:2]
    for layer in range(LAYERS):
        acts = extract_activations(model, ids, layer=layer, ctx=CTX, n_eval_chunks=2, n_fit=10)
        head = ContinueFrom(model, layer)
        given = acts.eval_ids if head.needs_ids else None
        report = requirement_dimension(
            {"truncate": truncate}, head, acts.eval_batches, grid=[24], input_ids=given
        )
        expected = compute_hooked_perplexity(model, chunks, layer, lambda states: truncate(states, 24))
        assert report.curves["truncate"][24] == pytest.approx(expected, rel=1e-5)
        assert report.intact_perplexity == pytest.approx(
            compute_hooked_perplexity(model, chunks, layer), rel=1e-5
        )
    at_head = requirement_dimension({"truncate": truncate}, resolve_head(model), acts.eval_batches, grid=[24])
    assert at_head.curves["truncate"][24] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("layer", [1, LAYERS - 1])
def test_patched_matches_the_hooked_forward(model, layer):
    ids = sample_tokens(CTX)
    expected = run_hooked_forward(model, ids, layer, lambda s: torch.cat([s[:2], truncate(s[2:], 24)]))[1]
    with torch.no_grad(), patched(model, layer, truncate, 24, keep_first=2):
        torch.testing.assert_close(model(ids[None]).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gemma3n", "4-D"), ("deepseek_v4", "4-D"), ("gemma4_kvshare", "bypass this layer")],
)
def test_models_without_a_bottleneck_are_refused(name, cause):
    with pytest.raises(IGLConfigError, match=cause):
        ContinueFrom(model_factory.build(name), 1)


@pytest.mark.parametrize("name", ["zamba2", "gemma4_ple"])
def test_blocks_that_read_ids_refuse_without_them(name):
    model = model_factory.build(name)
    acts = extract_activations(model, sample_tokens(64), layer=0, ctx=32, n_eval_chunks=1)
    head = ContinueFrom(model, 0)
    with pytest.raises(IGLConfigError, match="input_ids"):
        head(acts.eval_batches[0][0])
    with pytest.raises(IGLConfigError, match="input_ids"):
        requirement_dimension({"truncate": truncate}, head, acts.eval_batches, grid=[8])


def test_states_at_a_rotary_switch_need_their_chunk():
    model, ids = model_factory.build("phi3_longrope"), sample_tokens(CTX)
    head = ContinueFrom(model, 1)
    for chunk in (ids, ids[:-1]):
        states, expected = run_hooked_forward(model, chunk, 1)
        torch.testing.assert_close(head(states[: CTX - 1], chunk), expected[: CTX - 1], atol=1e-4, rtol=0)
    with pytest.raises(IGLConfigError, match="rotary"):
        head(states)
    batch = (states, torch.cat([ids[1:-1], torch.tensor([-100])]))
    with pytest.raises(IGLConfigError, match="rotary"):
        requirement_dimension({"truncate": truncate}, head, [batch], grid=[8])
