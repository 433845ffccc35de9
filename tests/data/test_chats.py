"""Chats, completions and tokenised rows, against plain forwards of one row at a time."""

import json
import math
import random
from contextlib import nullcontext

import model_factory
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quote_override
from transformers import AutoModelForCausalLM, AutoTokenizer

import igl.arms
import igl.nlp
from igl.results import compare

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}<unk>{{ m.content }}<pad>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant<unk>{% endif %}"
)
SMALL = {"layers": 1, "data": {"ctx": 200, "n_eval_chunks": 6, "n_fit": 900, "shuffle": False}}
SMALL["grid"] = {"ks": [8, 32]}


@pytest.fixture
def model(model_directory):
    return AutoModelForCausalLM.from_pretrained(model_directory)


@pytest.fixture
def tokenizer(model_directory):
    return AutoTokenizer.from_pretrained(model_directory, chat_template=TEMPLATE)


@pytest.fixture
def chats(corpus):
    rng, lines = random.Random(0), iter(corpus.read_text("utf-8").split("\n"))
    roles = ("user", "assistant")
    return [[{"role": role, "content": next(lines)} for role in roles * rng.randint(1, 2)] for _ in range(60)]


def label_chat(tokenizer, messages, generation_prompt, end_token):
    """Labels from after each `generation_prompt` through the next `end_token`, found in the tokens."""
    ids = tokenizer(
        tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False
    ).input_ids
    labels, is_scored = [], False
    for index, token in enumerate(ids):
        labels.append(token if is_scored else -100)
        is_scored = (
            token != end_token
            if is_scored
            else tokenizer.decode(ids[: index + 1]).replace(" ", "").endswith(generation_prompt)
        )
    return {"input_ids": ids, "labels": labels}


@torch.no_grad()
def compute_perplexity(model, rows):
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    losses = [float(model(**{name: torch.tensor([row[name]]) for name in row}).loss) for row in rows]
    return math.exp(np.dot(counts, losses) / sum(counts))


def test_smollm2_chats_equal_plain_forwards(chats):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    data = {"ctx": 256, "n_eval_chunks": 2, "n_fit": 600, "shuffle": False}
    row = igl.measure(model, chats, layers=28, data=data, grid={"ks": [64]}).iloc[0]
    rows = [
        label_chat(tokenizer, chat, "assistant\n", tokenizer.eos_token_id)
        for chat in chats[: len(row.chunk_nll)]
    ]
    assert row.intact_perplexity == pytest.approx(compute_perplexity(model, rows), rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba", "mistral_sw", "phi3_longrope", "dynamic"])
def test_unequal_rows_equal_plain_forwards(family):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    options = {"rope_parameters": rope, "max_position_embeddings": 120} if family == "dynamic" else {}
    model, rng, rows = model_factory.build("llama" if options else family, **options), random.Random(0), []
    for _ in range(40):
        ids = rng.choices(range(3, 200), k=rng.randint(110, 140) if len(rows) % 4 else rng.randint(2, 30))
        rows.append({"input_ids": ids, "labels": [rng.choice([i, -100]) for i in ids[:-1]] + ids[-1:]})
    row = igl.measure(model, rows, **SMALL).iloc[0]
    rows = sorted(rows[: len(row.chunk_nll)], key=lambda row: len(row["input_ids"]))  # as dynamic RoPE needs
    for column, k in (("intact_perplexity", None), ("perplexity", 8)):
        with igl.nlp.patched(model, 1, igl.arms.load(row), k, keep_first=1) if k else nullcontext():
            assert row[column] == pytest.approx(compute_perplexity(model, rows), rel=1e-4)


def test_every_form_of_a_chat_gives_the_same_cell(cli, model, tokenizer, chats):
    model.save_pretrained(directory := cli.directory / "chat")
    tokenizer.save_pretrained(directory)
    names = {"user": "human", "assistant": "gpt"}
    forms = [
        [{"messages": chat} for chat in chats],
        [{"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in c]} for c in chats],
        [{"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in c]} for c in chats],
        [{"text": None, "messages": chat} for chat in chats],
        [label_chat(tokenizer, chat, "assistant<unk>", 0) for chat in chats],
    ]
    forms.append(
        [
            {k: [0, 0, *v] for k, v in r.items()} | {"attention_mask": [0, 0] + [1] * len(r["labels"])}
            for r in forms[-1]
        ]
    )
    for index, rows in enumerate(forms):
        pd.DataFrame(rows).to_parquet(cli.directory / f"{index}.parquet")
        (cli.directory / f"{index}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for suffix in ("parquet", "jsonl"):
            path = quote_override("data.path", cli.directory / f"{index}.{suffix}")
            assert cli.run(quote_override("model.name", directory), path)["cell"].nunique() == 1


def test_tokens_after_the_end_of_turn_are_not_scored(model, tokenizer, chats):
    expected = igl.measure(model, chats, tokenizer=tokenizer, **SMALL).iloc[0]
    tokenizer.chat_template = TEMPLATE.replace("{% endif %}", "{% else %}<unk>{% endif %}")
    tokenizer.eos_token = "<unk>"
    actual = igl.measure(model, chats, tokenizer=tokenizer, **SMALL).iloc[0]
    assert sorted(actual.chunk_tokens) == sorted(expected.chunk_tokens)


def test_score_selects_the_completion_or_every_token(model, tokenizer, chats):
    rows = [{"prompt": chat[0]["content"], "completion": " " + chat[1]["content"]} for chat in chats]
    for score in ("auto", "all"):
        row = igl.measure(model, rows, **SMALL | {"data": SMALL["data"] | {"score": score}}).iloc[0]
        expected = []
        for texts in rows[: len(row.chunk_nll)]:
            ids = tokenizer(texts["prompt"] + texts["completion"]).input_ids
            start = len(tokenizer(texts["prompt"]).input_ids) if score == "auto" else 0
            expected.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
        assert row.intact_perplexity == pytest.approx(compute_perplexity(model, expected), rel=1e-4)


def test_every_arm_fits_on_chats_and_comparisons_weight_by_tokens(model, tokenizer, chats):
    arm = {"steps": 20, "finetune_steps": 2}
    arms = ["pca", "fisher", "autoencoder", "chart"]
    table = igl.measure(model, chats, tokenizer=tokenizer, arms=arms, arm=arm, **SMALL)
    assert set(table["status"]) == {"done"} and len(set(table["chunk_tokens"][0])) > 1
    perplexities = table.pivot(index="k", columns="arm", values="perplexity")
    ratios = compare(table, "pca", "fisher", per_k=True)["ratio"]
    assert list(ratios) == pytest.approx(list(perplexities["pca"] / perplexities["fisher"]))


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ messages | length }}" + TEMPLATE, "differently as the chat grows")],
)
def test_unusable_template_is_refused(model, tokenizer, chats, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(igl.IGLConfigError, match=cause):
        igl.measure(model, chats, tokenizer=tokenizer, **SMALL)
