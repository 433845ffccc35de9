"""Arguments that are easy to get wrong are converted, or refused with what is expected."""

import model_factory
import pytest
import torch

import igl
from igl import IGLConfigError
from igl.arms import PCA, Autoencoder, FitData
from igl.nlp import ContinueFrom, extract_activations, fisher_metric, patched, requirement_dimension


@pytest.fixture(scope="module")
def model():
    return model_factory.build("llama")


@pytest.fixture(scope="module")
def acts(model):
    ids = torch.randint(3, 200, (1, 640), generator=torch.Generator().manual_seed(0))
    return extract_activations(model, ids, layer=1, ctx=32, n_eval_chunks=4)


def test_wrong_argument_is_named(model, acts):
    pca, head = PCA().fit(FitData(acts.fit)), ContinueFrom(model, 1)
    valid = {
        "projectors": {"pca": pca},
        "head": head,
        "batches": acts.eval_batches,
        "grid": 8,
        "tolerances": 1.1,
    }
    assert list(requirement_dimension(**valid).curves["pca"]) == [8]
    invalid = {
        "projectors": [[pca], pca, {"pca": PCA()}],
        "batches": [acts, acts.eval_batches[0]],
        "head": [model],
    }
    for name, values in invalid.items():
        for value in values:
            with pytest.raises(IGLConfigError, match=f"{name} must be"):
                requirement_dimension(**valid | {name: value})
    with pytest.raises(IGLConfigError, match="from layer 1"):
        requirement_dimension(**valid | {"head": ContinueFrom(model, 2)})
    for call in (lambda: PCA().fit(acts.fit), lambda: FitData(acts), lambda: pca(acts.fit[:, :9], 8)):
        with pytest.raises(IGLConfigError):
            call()


def test_arrays_are_converted(model, acts):
    pca, head, states = PCA().fit(FitData(acts.fit.numpy())), ContinueFrom(model, 1), acts.fit[:8]
    assert torch.equal(pca(states.numpy(), 8), pca(states, 8)) and torch.equal(
        head(states.numpy()), head(states)
    )


def test_gradients_work_in_inference_mode(model, acts, cli):
    expected = fisher_metric(model, acts.fit_ids, layer=1)
    with torch.inference_mode():
        metric = fisher_metric(model, acts.fit_ids.clone(), layer=1)
        assert torch.equal(metric, expected)
        Autoencoder(steps=3, finetune_steps=0).fit(FitData(acts.fit.clone(), metric))
        assert set(cli.run("arm=fisher")["status"]) == {"done"}
        frozen = model_factory.build("llama")
    with pytest.raises(IGLConfigError, match="inference_mode"):
        fisher_metric(frozen, acts.fit_ids, layer=1)


def test_nested_block_is_checked_without_the_outer_projection(model, acts):
    calls = []
    outer = patched(model, 2, lambda states, k: calls.append(k) or states.roll(k, 1), 1)
    with outer, patched(model, 1, model_factory.truncate, 8):
        assert not calls
        model(acts.eval_ids[:1])
    assert calls == [1]


def test_saved_arm_warns_at_another_layer(cli, model):
    arm = igl.arms.load(cli.run()["arm_file"][0]).to("cpu")
    with pytest.warns(UserWarning, match="fitted at layer 1, and is used at 2"), patched(model, 2, arm, 8):
        pass
