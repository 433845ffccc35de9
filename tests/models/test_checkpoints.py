"""Checkpoints as people have them are measured as they are, or refused with the cause."""

import json
import os
import shutil

import model_factory
import peft
import pytest
import safetensors.torch
import torch
from helpers import quote_override
from transformers import AutoModelForCausalLM, AutoTokenizer

import igl


@pytest.fixture
def directory(cli):
    cli.model = shutil.copytree(cli.model, cli.directory / "model")
    return cli.model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(directory, edit):
    weights = {k: v.clone() for k, v in safetensors.torch.load_file(directory / "model.safetensors").items()}
    safetensors.torch.save_file(edit(weights), directory / "model.safetensors", {"format": "pt"})


DOWN = "model.layers.2.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda w: w | {f"{DOWN}_scale": torch.ones(1)}, "weight_scale"),
        (lambda w: w | {"model.layers.4.mlp.up_proj.weight": torch.ones(1)}, "model.layers.4"),
        (lambda w: w | {"lm_head.bias": torch.ones(1)}, "lm_head.bias"),
        (lambda w: {f"_orig_mod.{key}": value for key, value in w.items()}, "'_orig_mod.'"),
        (lambda w: w | {DOWN: w[DOWN][:, :50].contiguous()}, "[64, 50]"),
        (lambda w: w | {DOWN: w[DOWN] * torch.nan}, f"{DOWN} has NaN"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused(cli, directory, edit, cause):
    edit_weights(directory, edit)
    assert cause in cli.expect_error()


def test_value_head_gets_a_notice(cli, directory):
    edit_weights(directory, lambda weights: weights | {"v_head.summary.weight": torch.ones(1)})
    assert (result := cli.sweep()).status == 0 and "v_head.summary.weight" in result.text


def test_quantisation_that_is_not_applied_is_refused(cli, directory):
    edit_json(directory / "config.json", quantization_config={"quant_method": "unknown"})
    assert "quantization_config" in cli.expect_error()


def test_lfs_pointer_and_missing_vocabulary_are_named(cli, directory):
    (directory / "tokenizer.json").unlink()
    edit_json(directory / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert "tokenizer.json" in cli.expect_error()
    (directory / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in cli.expect_error()


@pytest.mark.parametrize("is_sharded", [True, False])
def test_two_sets_of_weights_must_be_equal(cli, directory, is_sharded):
    weights, expected = safetensors.torch.load_file(directory / "model.safetensors"), cli.run()

    def save_other_set(weights):
        torch.save(weights, directory / ("weights-1.bin" if is_sharded else "pytorch_model.bin"))
        if is_sharded:
            index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "weights-1.bin")}
            (directory / "pytorch_model.bin.index.json").write_text(json.dumps(index))

    save_other_set(weights)
    assert set(cli.run()["perplexity"]) == set(expected["perplexity"])
    changed = weights | {DOWN: 0 * weights[DOWN]}
    save_other_set({key.removeprefix("model."): value for key, value in changed.items()})
    assert "two sets of weights" in cli.expect_error()
    save_other_set(changed)
    assert "two sets of weights, model.safetensors and" in cli.expect_error()
    (directory / "model.safetensors").unlink()
    assert cli.run()["intact_perplexity"].nunique() == 2


def test_adapter_with_added_tokens_is_measured_and_unused_tensors_are_refused(cli, directory):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
    )
    tokenizer.add_tokens(["ab", "<new>"])
    model.resize_token_embeddings(len(tokenizer) + 3)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(model, config)).save_pretrained(adapter := cli.directory / "adapter")
    tokenizer.save_pretrained(adapter)
    row = cli.run(quote_override("model.name", adapter)).iloc[0]
    ids = torch.tensor(cli.read_chunks(row.eval_hash))
    assert row.intact_perplexity == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    assert "v_proj" in cli.expect_error(quote_override("model.name", adapter))


def test_no_kernel_is_fetched_from_the_hub(cli):
    assert "trust_remote_code" in cli.expect_error("model.attention=kernels-community/flash-attn2")


def test_context_limit_includes_the_rope_factor(cli, corpus):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    model = model_factory.build("qwen2", max_position_embeddings=32, rope_parameters=rope)
    ids = torch.randint(3, 200, (3000,), generator=torch.Generator().manual_seed(0))
    data = {"ctx": 128, "n_eval_chunks": 4, "n_fit": 600, "shuffle": False}
    row, chunks = (
        igl.measure(model, ids, layers=1, data=data, grid={"ks": [8]}).iloc[0],
        ids[:512].view(4, -1),
    )
    assert row.intact_perplexity == pytest.approx(model(chunks, labels=chunks).loss.exp().item(), rel=1e-4)
    with pytest.raises(igl.IGLConfigError, match="128 positions"):
        igl.measure(model, ids, data={"ctx": 129})


def test_partial_snapshot_is_used_offline(cli, tmp_path):
    from huggingface_hub import snapshot_download

    cli.model, patterns = "EleutherAI/pythia-14m", ["config.json", "tokenizer*", "model.safetensors"]
    snapshot_download(cli.model, allow_patterns=patterns, cache_dir=tmp_path / "hub")
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    output = (process := cli.start(env=environment)).communicate()[0]
    assert process.returncode == 0, output
