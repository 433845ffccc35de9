"""Tiny random models of many families, and the hooked forward that they are checked against."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB, WIDTH, LAYERS, CTX = 211, 64, 4, 128

TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BARE = {**TOKENS, "hidden_size": WIDTH, "num_hidden_layers": LAYERS}
HEADS = {**BARE, "num_attention_heads": 4}
PLAIN = {**HEADS, "intermediate_size": 96, "max_position_embeddings": 256}
GROUPED = {**PLAIN, "num_key_value_heads": 2}
SIZED = {**GROUPED, "head_dim": 16}
WINDOWS = {**SIZED, "sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA = {**WINDOWS, "query_pre_attn_scalar": 16}
PER_LAYER = {
    **WINDOWS,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT = {**TOKENS, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": 256}
OPT = {**HEADS, "ffn_dim": 96, "max_position_embeddings": 256}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": CTX - 1,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 2}

EXACT = {
    "gpt2": ("gpt2", GPT),
    "gpt_neox": ("gpt_neox", PLAIN),
    "llama": ("llama", GROUPED),
    "mistral_sw": ("mistral", {**SIZED, "sliding_window": 32}),
    "qwen2": ("qwen2", GROUPED),
    "qwen2_sw": (
        "qwen2",
        {**GROUPED, "use_sliding_window": True, "sliding_window": 32, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", SIZED),
    "qwen3_moe": ("qwen3_moe", {**SIZED, **EXPERTS}),
    "mixtral": ("mixtral", {**SIZED, "num_local_experts": 4}),
    "gemma": ("gemma", SIZED),
    "gemma2": ("gemma2", {**GEMMA, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}),
    "gemma3_text": ("gemma3_text", GEMMA),
    "phi": ("phi", GROUPED),
    "phi3": ("phi3", {**GROUPED, "original_max_position_embeddings": 256}),
    "phi3_sw": ("phi3", {**GROUPED, "sliding_window": 32, "original_max_position_embeddings": 256}),
    "phi3_longrope": (
        "phi3",
        {**GROUPED, "original_max_position_embeddings": CTX - 1, "rope_parameters": LONGROPE},
    ),
    "olmo2": ("olmo2", GROUPED),
    "opt": ("opt", {**OPT, "word_embed_proj_dim": WIDTH}),
    "opt_proj": ("opt", {**OPT, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "gpt_bigcode": ("gpt_bigcode", GPT),
    "bloom": ("bloom", {**TOKENS, "hidden_size": WIDTH, "n_layer": LAYERS, "n_head": 4}),
    "falcon": ("falcon", HEADS),
    "cohere": ("cohere", {**GROUPED, "logit_scale": 0.0625}),
    "granite": (
        "granite",
        {
            **GROUPED,
            "logits_scaling": 8.0,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.25,
        },
    ),
    "smollm3": ("smollm3", GROUPED),
    "gpt_oss": ("gpt_oss", {**SIZED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 32}),
    "mamba": ("mamba", {**BARE, "state_size": 4}),
    "qwen3_next": (
        "qwen3_next",
        {
            **SIZED,
            **EXPERTS,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "shared_expert_intermediate_size": 32,
        },
    ),
    "zamba2": (
        "zamba2",
        {
            **PLAIN,
            "layers_block_type": ["mamba", "hybrid"] * 2,
            "mamba_d_state": 4,
            "chunk_size": 16,
            "use_mamba_kernels": False,
        },
    ),
    "gemma4_ple": ("gemma4_text", {**PER_LAYER, "global_head_dim": 16}),
    "gemma3_vlm": (
        "gemma3",
        {
            "text_config": GEMMA,
            "vision_config": {**VISION, "image_size": 28, "patch_size": 14},
            "mm_tokens_per_image": 4,
        },
    ),
}
REFUSED = {
    "gemma3n": (
        "gemma3n_text",
        {**PER_LAYER, "num_kv_shared_layers": 2, "laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4},
    ),
    "gemma4_kvshare": ("gemma4_text", {**PER_LAYER, "global_head_dim": 16, "num_kv_shared_layers": 2}),
    "deepseek_v4": (
        "deepseek_v4",
        {
            **HEADS,
            "head_dim": 32,
            "q_lora_rank": 16,
            "moe_intermediate_size": 32,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 32,
            "o_groups": 2,
            "o_lora_rank": 16,
            "index_n_heads": 2,
            "index_head_dim": 16,
            "index_topk": 8,
            "partial_rotary_factor": 0.25,
            "max_position_embeddings": 256,
        },
    ),
}


def sample_tokens(count, seed=0):
    return torch.randint(3, VOCAB, (count,), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def randomise(model):
    """Default initialisation hides errors: large weights, uneven gains and logits of about ±10 show them."""
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and "A_log" not in name:
            parameter.normal_(0, 0.12)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))
    for _ in range(2):
        peak = model(sample_tokens(32)[None], use_cache=False).logits.abs().max()
        model.get_output_embeddings().weight.mul_(10 / peak)
    return model


def build(name, attention=None, **changes):
    model_type, settings = {**EXACT, **REFUSED}[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**settings, **changes})
    return randomise(AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval())


def get_blocks(model):
    lists = [(name, m) for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)]
    return next(m for name, m in lists if name.split(".")[-1] in ("h", "layers") and "vision" not in name)


@torch.no_grad()
def run_hooked_forward(model, ids, layer, edit=lambda states: states):
    """The states at `layer`, and the model's own logits with `edit` applied to them."""
    observed = []

    def swap(states):
        observed.append(states[0].float().clone())
        return edit(observed[0].clone())[None].to(states.dtype)

    def after_block(module, args, output):
        return (swap(output[0]), *output[1:]) if isinstance(output, tuple | list) else swap(output)

    blocks = get_blocks(model)
    if layer == len(blocks) - 1:
        handle = model.get_output_embeddings().register_forward_pre_hook(lambda m, args: (swap(args[0]),))
    else:
        handle = blocks[layer].register_forward_hook(after_block)
    with handle:
        logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
    return observed[0], logits


def compute_hooked_perplexity(model, chunks, layer, edit=lambda states: states):
    losses = [
        torch.nn.functional.cross_entropy(
            run_hooked_forward(model, ids, layer, edit)[1][:-1].double(), ids[1:]
        )
        for ids in chunks
    ]
    return float(torch.stack(losses).mean().exp())


def with_fp32_head(model, dtype):
    """A half-precision model whose head takes states rounded to `dtype`, and multiplies in fp32."""
    model.set_output_embeddings(head := copy.deepcopy(model.get_output_embeddings()).float())
    head.register_forward_pre_hook(lambda _, args: (args[0].to(dtype).float(),))
    return model


def truncate(states, k):
    """A projector that needs no fit."""
    return torch.cat([states[:, :k], torch.zeros_like(states[:, k:])], 1)


def fit_svd_projector(fit):
    mean = fit.double().mean(0)
    axes = torch.linalg.svd(fit.double() - mean, full_matrices=False).Vh
    return lambda states, k: ((states.double() - mean) @ axes[:k].T @ axes[:k] + mean).float()
