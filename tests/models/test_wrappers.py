"""Models as users really hold them: wrapped, compiled, offloaded, in half precision, or not causal at all."""

import copy
import subprocess
import sys

import model_factory
import peft
import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from model_factory import compute_hooked_perplexity, run_hooked_forward, sample_tokens, truncate
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from igl import IGLConfigError
from igl.nlp import (
    ContinueFrom,
    extract_activations,
    fisher_metric,
    patched,
    requirement_dimension,
    resolve_head,
)

IDS = sample_tokens(96)


def measure_perplexity(model, layer):
    acts = extract_activations(model, IDS, layer=layer, ctx=32, n_eval_chunks=2)
    return requirement_dimension(
        {"truncate": truncate}, ContinueFrom(model, layer), acts.eval_batches, grid=[24]
    ).curves["truncate"][24]


def compute_expected(model, layer):
    return compute_hooked_perplexity(model, IDS.view(3, 32)[:2], layer, lambda states: truncate(states, 24))


def compiled_in_place(model, _directory):
    model.compile(backend="eager")
    return model


def compiled_forward(model, _directory):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_blocks(model, _directory):
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(block, backend="eager")
    return model


def offload_to_disk(model, directory):
    device_map = {
        f"model.{name}": "cpu" for name in ("embed_tokens", "rotary_emb", "norm", "layers.0", "layers.2")
    }
    device_map |= dict.fromkeys(("model.layers.1", "model.layers.3", "lm_head"), "disk")
    return dispatch_model(model, device_map, offload_dir=directory)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, _: torch.compile(model, backend="eager"),
        compiled_in_place,
        compiled_forward,
        compiled_blocks,
        lambda model, _: cpu_offload(model, torch.device("cpu")),
        offload_to_disk,
    ],
)
def test_projection_applies_to_wrapped_models(wrap, tmp_path):
    plain, model = model_factory.build("llama"), wrap(model_factory.build("llama"), tmp_path)
    for layer in (1, 3):
        assert measure_perplexity(model, layer) == pytest.approx(compute_expected(plain, layer), rel=1e-5)
    with torch.no_grad(), patched(model, 1, truncate, 24):
        torch.testing.assert_close(
            model(IDS[None]).logits[0], run_hooked_forward(plain, IDS, 1, lambda s: truncate(s, 24))[1]
        )
    metric = fisher_metric(model, IDS.view(3, 32), layer=1)
    torch.testing.assert_close(metric, fisher_metric(plain, IDS.view(3, 32), layer=1))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head"]])
def test_lora(targets):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, lora_dropout=0.5
    )
    model = peft.get_peft_model(model_factory.build("llama"), config).train()
    merged = copy.deepcopy(model).merge_and_unload().eval()
    for layer in (1, 3):
        assert measure_perplexity(model, layer) == pytest.approx(compute_expected(merged, layer), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "mamba", "gemma2"])
def test_half_precision_is_the_body_plus_an_fp32_head(name, dtype):
    model, ids = model_factory.build(name).to(dtype), IDS[:32]
    states, logits = run_hooked_forward(model, ids, 1, lambda s: truncate(s, 24))
    assert torch.equal(ContinueFrom(model, 1)(truncate(states, 24)), logits)
    report = requirement_dimension(
        {"truncate": truncate}, ContinueFrom(model, 1), [(states[:-1], ids[1:])], grid=[24]
    )
    model = model_factory.with_fp32_head(model, dtype)
    assert report.curves["truncate"][24] == pytest.approx(
        compute_hooked_perplexity(model, [ids], 1, lambda s: truncate(s, 24)), rel=1e-5
    )


def get_module_state(model):
    return [
        (name, m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for name, m in model.named_modules()
    ]


def test_a_training_model_gives_eval_results_and_stays_as_it_was():
    model = model_factory.build("gpt2")
    expected_perplexity, (states, logits) = compute_expected(model, 1), run_hooked_forward(model, IDS, 1)
    head = ContinueFrom(model, 1)
    model.train().transformer.h[0].eval()
    before, weights, rng = get_module_state(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert measure_perplexity(model, 1) == pytest.approx(expected_perplexity, rel=1e-5)
    torch.testing.assert_close(head(states), logits, atol=1e-4, rtol=0)
    resolve_head(model)
    fisher_metric(model, IDS.view(3, 32), layer=1)
    with pytest.raises(KeyError), patched(model, 1, truncate, 8):
        raise KeyError
    assert get_module_state(model) == before and torch.equal(torch.get_rng_state(), rng)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_a_head_follows_later_edits_of_the_model():
    model = model_factory.build("llama")
    head = ContinueFrom(model, 1)
    model.model.layers[2].mlp.up_proj.weight.data[::2] = 0
    states, logits = run_hooked_forward(model, IDS, 1)
    torch.testing.assert_close(head(states), logits, atol=1e-4, rtol=0)


def test_a_head_follows_a_cast_of_the_model():
    model = model_factory.build("gpt_neox").half()
    head = ContinueFrom(model, 3)
    states, logits = run_hooked_forward(model.float(), IDS, 3)
    torch.testing.assert_close(head(states), logits, atol=1e-4, rtol=0)


def test_a_model_that_rescales_its_own_weights_keeps_them():
    config = {**model_factory.BARE, "context_length": 128, "rescale_every": 1}
    model = create_model(AutoModelForCausalLM, "rwkv", **config)
    head, before = ContinueFrom(model, 1), model(IDS[None]).logits
    for _ in range(2):
        model.train()(IDS[None])
        head(torch.ones(4, model_factory.WIDTH))
    torch.testing.assert_close(model.eval()(IDS[None]).logits, before)


def test_experts_that_report_their_router():
    model = model_factory.build("mixtral", output_router_logits=True)
    assert measure_perplexity(model, 3) == pytest.approx(compute_expected(model, 3), rel=1e-5)


def test_autocast_does_not_reach_the_scoring():
    model = model_factory.build("llama")
    batches = extract_activations(model, IDS, layer=1, ctx=32, n_eval_chunks=2).eval_batches
    head = ContinueFrom(model, 1)
    with torch.autocast("cpu", torch.bfloat16):
        report = requirement_dimension({"truncate": truncate}, head, batches, grid=[24])
    assert report.curves["truncate"][24] == pytest.approx(compute_expected(model, 1), rel=1e-5)


@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
    ],
)
def test_reduced_fp32_is_suspended_and_then_restored(setting):
    script = f"""
import torch
from igl.kernels.matmul import enforce_fp32
def state():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = None
    return older, torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
{setting}
before, x = state(), torch.randn(256, 256)
with enforce_fp32():
    assert state() == ("highest", "ieee", "ieee")
    assert (x @ x - x.double() @ x.double()).abs().max() < 1e-3
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", [*sorted(model_factory.EXACT.keys() - {"zamba2", "gemma4_ple"}), "olmo"])
def test_onednn_changes_no_result(name, monkeypatch):
    """igl would not choose it for such tiny layers. OLMo clamps a layer's output in place."""
    olmo = {**model_factory.GROUPED, "clip_qkv": 0.1}
    model = create_model(AutoModelForCausalLM, name, **olmo) if name == "olmo" else model_factory.build(name)
    metric = fisher_metric(model, IDS.view(3, 32), layer=1)
    monkeypatch.setattr("igl.kernels.matmul._MIN_ONEDNN_WEIGHTS", 0)
    monkeypatch.setattr("igl.kernels.matmul.is_onednn_enabled", lambda: True)
    assert measure_perplexity(model, 1) == pytest.approx(compute_expected(model, 1), rel=1e-5)
    assert (fisher_metric(model, IDS.view(3, 32), layer=1) - metric).norm() < 1e-3 * metric.norm()


def test_a_soft_cap_is_exact_at_large_logits():
    model = model_factory.build("gemma2", tie_word_embeddings=False)
    model.lm_head.weight.data *= 8
    assert measure_perplexity(model, 2) == pytest.approx(compute_expected(model, 2), rel=1e-4)


def create_model(kind, model_type, **config):
    return kind.from_config(AutoConfig.for_model(model_type, **config)).eval()


def create_prompt_tuned_model():
    return peft.get_peft_model(
        model_factory.build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: create_model(AutoModelForMaskedLM, "bert", **model_factory.PLAIN), "not causal"),
        (lambda: create_model(AutoModelForCausalLM, "roberta", **model_factory.PLAIN), "not causal"),
        (
            lambda: create_model(
                AutoModelForSeq2SeqLM, "t5", d_model=16, d_ff=16, num_layers=2, vocab_size=99
            ),
            "encoder-decoder",
        ),
        (lambda: model_factory.build("llama").model, "no unembedding"),
        (lambda: torch.nn.Linear(2, 2), "no unembedding"),
        (create_prompt_tuned_model, "prompt tuning"),
    ],
)
def test_model_without_causal_perplexity_is_refused(make, cause):
    model = make()
    for call in (
        resolve_head,
        lambda m: ContinueFrom(m, 0),
        lambda m: extract_activations(m, IDS, layer=0, ctx=4),
    ):
        with pytest.raises(IGLConfigError, match=cause):
            call(model)


def test_a_forward_that_hides_the_original_is_refused():
    model = model_factory.build("llama")
    own = model.model.forward
    model.model.forward = lambda *args, **kwargs: own(*args, **kwargs)
    with pytest.raises(IGLConfigError, match="not recognised"):
        ContinueFrom(model, 1)


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("llama", None),
        ("llama", "static"),
        ("gpt2", None),
        ("opt", None),
        ("mamba", None),
        ("gemma3_vlm", None),
    ],
)
@pytest.mark.parametrize("padding", [0, 3])
def test_patched_counts_positions_under_a_cache_and_left_padding(name, cache, padding):
    model, prompts = model_factory.build(name), [IDS[:2], IDS[10 : 12 + padding]]
    ids = torch.stack([torch.nn.functional.pad(p, (2 + padding - len(p), 0)) for p in prompts])
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with patched(model, 1, truncate, 24, keep_first=4):
        output = model.generate(
            ids, attention_mask=(ids != 0).long(), do_sample=False, cache_implementation=cache, **options
        )
    for row, prompt in enumerate(prompts):
        sequence = torch.cat([prompt, output.sequences[row, -5:]])
        logits = run_hooked_forward(model, sequence, 1, lambda s: torch.cat([s[:4], truncate(s[4:], 24)]))[1]
        torch.testing.assert_close(torch.stack(output.logits)[:, row], logits[-6:-1], atol=2e-4, rtol=0)


@torch.no_grad()
def test_patched_counts_positions_in_a_users_own_loop():
    model, cache = model_factory.build("llama"), None
    with patched(model, 1, truncate, 24, keep_first=2):
        for token in IDS[:5]:
            output = model(token.view(1, 1), **({"cache": cache} if cache else {}), use_cache=True)
            cache = output.cache
    logits = run_hooked_forward(model, IDS[:5], 1, lambda s: torch.cat([s[:2], truncate(s[2:], 24)]))[1]
    torch.testing.assert_close(output.logits[0, 0], logits[-1], atol=1e-4, rtol=0)
