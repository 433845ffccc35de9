"""Pretrained weights from the Hub, against their own hooked forward."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from model_factory import compute_hooked_perplexity, fit_svd_projector, get_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer

from igl.nlp import ContinueFrom, extract_activations, requirement_dimension, resolve_head


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
)
def test_real_weights(name, dtype):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    ids = AutoTokenizer.from_pretrained(name)(topics["execmodel"]).input_ids[:144]
    oracle, last = copy.deepcopy(model), len(get_blocks(model)) - 1
    oracle.set_output_embeddings(head := copy.deepcopy(oracle.get_output_embeddings()).double())
    head.forward = lambda states: torch.nn.functional.linear(states.double(), head.weight)
    for layer in (last // 2, last):
        acts = extract_activations(model, ids, layer=layer, ctx=48, n_eval_chunks=1)
        pca = fit_svd_projector(acts.fit)
        for head_closure in [ContinueFrom(model, layer), *([resolve_head(model)] if layer == last else [])]:
            report = requirement_dimension({"pca": pca}, head_closure, acts.eval_batches, grid=[64])
            for value, edit in (
                (report.intact_perplexity, lambda s: s),
                (report.curves["pca"][64], lambda s, p=pca: p(s, 64)),
            ):
                assert value == pytest.approx(
                    compute_hooked_perplexity(oracle, acts.eval_ids, layer, edit), rel=2e-4
                )
