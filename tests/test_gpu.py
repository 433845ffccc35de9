"""What a GPU gives, against the same model on the CPU. The other tests' sweeps take a GPU by themselves."""

import copy
import warnings

import model_factory
import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from helpers import quote_override
from model_factory import CTX, LAYERS, compute_hooked_perplexity, run_hooked_forward, sample_tokens, truncate

from igl.arms import PCA, Autoencoder, Chart, Fisher, FitData, Random
from igl.nlp import (
    ChunkKL,
    ContinueFrom,
    extract_activations,
    fisher_metric,
    patched,
    requirement_dimension,
    resolve_head,
    search_dimension,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
IDS = sample_tokens(3 * CTX)


def project_states(states):
    return truncate(states, 24)


def move_to_gpu(batches):
    return [(states.cuda(), targets.cuda()) for states, targets in batches]


def assert_matches(model, plain, layer):
    acts = extract_activations(model, IDS, layer=layer, ctx=CTX, n_eval_chunks=2)
    expected = compute_hooked_perplexity(plain, IDS.view(3, CTX)[:2], layer, project_states)
    heads = [(ContinueFrom(model, layer), {"input_ids": acts.eval_ids})]
    heads += [(resolve_head(model), {})] if layer == LAYERS - 1 else []
    for head, options in heads:
        for batches in (acts.eval_batches, move_to_gpu(acts.eval_batches)):
            report = requirement_dimension({"truncate": truncate}, head, batches, grid=[24], **options)
            assert report.curves["truncate"][24] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", sorted(model_factory.EXACT))
def test_every_family_matches_its_forward_on_the_cpu(name):
    plain = model_factory.build(name)
    model, ids = copy.deepcopy(plain).cuda(), IDS[:CTX]
    for layer in range(LAYERS):
        assert_matches(model, plain, layer)
    states, logits = run_hooked_forward(model, ids.cuda(), 1, project_states)
    torch.testing.assert_close(
        ContinueFrom(model, 1)(project_states(states).cpu(), ids), logits, atol=1e-4, rtol=0
    )
    with torch.no_grad(), patched(model, 1, truncate, 24):
        torch.testing.assert_close(model(ids[None].cuda()).logits[0], logits, atol=1e-4, rtol=0)
    actual, expected = (fisher_metric(m, ids[None, :32], layer=1) for m in (model, plain))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def dispatch_to_two_devices(model):
    device_map = {f"model.{name}": 0 for name in ("embed_tokens", "rotary_emb", "layers.0", "layers.2")}
    return dispatch_model(
        model,
        device_map | dict.fromkeys(("model.layers.1", "model.layers.3", "model.norm", "lm_head"), "cpu"),
    )


def offload_all(model):
    return cpu_offload(model, torch.device("cuda:0"))


@pytest.mark.parametrize("dispatch", [dispatch_to_two_devices, offload_all])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_offloaded_models(name, dispatch):
    plain = model_factory.build(name, tie_word_embeddings=False)
    model, chunk = dispatch(copy.deepcopy(plain)), IDS[None, :32]
    for layer in (0, 1, 3):
        assert_matches(model, plain, layer)
    actual, expected = (fisher_metric(m, chunk, layer=1) for m in (model, plain))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_gradients_do_not_gather_an_offloaded_model_on_the_gpu():
    model = model_factory.build("llama", intermediate_size=65536, num_hidden_layers=8)
    size = sum(parameter.nbytes for parameter in model.parameters())
    offload_all(model)
    fisher_metric(model, IDS[None, :4], layer=7)  # cuBLAS takes its workspace
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    fisher_metric(model, IDS[None, :4], layer=0)
    assert torch.cuda.max_memory_allocated() - before < size / 2


def test_tf32_does_not_reach_the_scoring():
    plain = model_factory.build("llama")
    model = copy.deepcopy(plain).cuda()
    batches = extract_activations(model, IDS, layer=1, ctx=CTX, n_eval_chunks=2).eval_batches
    expected = requirement_dimension({"truncate": truncate}, ContinueFrom(model, 1), batches, grid=[24])
    torch.set_float32_matmul_precision("high")
    try:
        assert (
            requirement_dimension({"truncate": truncate}, ContinueFrom(model, 1), batches, grid=[24])
            == expected
        )
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "mamba", "gemma2"])
def test_half_precision_is_the_body_plus_an_fp32_head(name, dtype):
    model, ids = model_factory.build(name).to("cuda", dtype), IDS[:32].cuda()
    states = run_hooked_forward(model, ids, 1)[0]
    report = requirement_dimension(
        {"truncate": truncate}, ContinueFrom(model, 1), [(states[:-1], ids[1:])], grid=[24]
    )
    model = model_factory.with_fp32_head(model, dtype)
    assert report.curves["truncate"][24] == pytest.approx(
        compute_hooked_perplexity(model, [ids], 1, project_states), rel=1e-5
    )


@pytest.mark.parametrize(
    "arm", [PCA(), Random(), Fisher(), Autoencoder(steps=40, finetune_steps=4), Chart(steps=40)]
)
def test_arms_fit_and_search_on_the_gpu(arm):
    model = model_factory.build("llama").cuda()
    acts = extract_activations(model, sample_tokens(26 * 64), layer=1, ctx=64, n_eval_chunks=10)
    kl, metric = ChunkKL(model, acts.fit_ids, layer=1), fisher_metric(model, acts.fit_ids, layer=1)
    fitted = arm.fit(FitData(acts.fit.cuda(), metric, kl=kl, held_out_kl=kl))
    curve = search_dimension({"arm": fitted}, ContinueFrom(model, 1), move_to_gpu(acts.eval_batches)).curves[
        "arm"
    ]
    plain, on_cpu = model_factory.build("llama"), fitted.to("cpu")
    for k, value in curve.items():
        expected = compute_hooked_perplexity(
            plain, acts.eval_ids.cpu(), 1, lambda states, k=k: on_cpu(states, k)
        )
        assert value == pytest.approx(expected, rel=1e-4)


def test_more_chunks_add_no_synchronization():
    model = model_factory.build("llama").cuda()
    acts, head = (
        extract_activations(model, sample_tokens(41 * 32), layer=1, ctx=32, n_eval_chunks=40),
        ContinueFrom(model, 1),
    )
    arms, batches = {"pca": PCA().fit(FitData(acts.fit.cuda()))}, move_to_gpu(acts.eval_batches)

    def count_synchronizations(chunks, grid):
        with warnings.catch_warnings(record=True) as observed:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                requirement_dimension(arms, head, batches[:chunks], grid=grid)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in observed)

    count_synchronizations(2, [8])
    small_count, large_count = (
        count_synchronizations(chunks, [8, 16]) - count_synchronizations(chunks, [8]) for chunks in (2, 40)
    )
    assert 0 < small_count == large_count


def test_batches_halve_when_the_gpu_memory_runs_out():
    model = model_factory.build("llama", intermediate_size=16384).cuda()
    acts, head = (
        extract_activations(model, sample_tokens(65 * CTX), layer=1, ctx=CTX, n_eval_chunks=64),
        ContinueFrom(model, 1),
    )
    expected = requirement_dimension({"truncate": truncate}, head, acts.eval_batches, grid=[24])
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    allowed = torch.cuda.memory_reserved() + (400 << 20)  # the whole batch needs 1.5 GB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        report = requirement_dimension({"truncate": truncate}, head, acts.eval_batches, grid=[24])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert report.curves["truncate"] == pytest.approx(expected.curves["truncate"], rel=1e-5)


@pytest.mark.parametrize(
    "placement",
    [(), ("hydra.launcher.workers=2",), ("model.device_map=auto", "model.max_memory=[0:400KB,cpu:1GB]")],
)
def test_sweep_matches_the_cpu(cli, placement):
    cells = ("arm=pca,fisher,random", "layer=1,3")
    on_cpu = cli.run(*cells, "model.device=cpu", quote_override("out", cli.directory / "cpu"))
    table = cli.run(*cells, *placement)
    assert set(on_cpu["device"]) == {"cpu"} and set(table["device"]) == {torch.cuda.get_device_name()}
    first, second = (rows.set_index(["cell", "k"]).sort_index() for rows in (on_cpu, table))
    for column in ("perplexity", "kl"):
        assert second[column].tolist() == pytest.approx(first[column].tolist(), rel=1e-3)
