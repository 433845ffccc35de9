"""The arms, against independent solvers and on data of known dimension."""

import math
import sys
from types import SimpleNamespace

import model_factory
import pytest
import torch
from transformers import AutoModelForCausalLM

import igl.arms
from igl import IGLConfigError
from igl.arms import PCA, Autoencoder, Chart, Fisher, FitData, Random
from igl.kernels import matmul
from igl.nlp import ChunkKL, extract_activations, fisher_metric, patched

LEARNED = {
    "autoencoder": lambda **settings: Autoencoder(hidden=256, batch_size=256, **settings),
    **{
        kernel: lambda kernel=kernel, **settings: Chart(
            kernel=kernel, anchors=256, batch_size=256, **settings
        )
        for kernel in ("gaussian", "laplacian", "cauchy")
    },
}


def sample_manifold(count, dimension, seed=0, width=24):
    """Points of a `dimension`-dimensional sheet that is bent through the whole width."""
    shape = torch.Generator().manual_seed(dimension)
    waves, phases = torch.randn(dimension, width, generator=shape), torch.rand(width, generator=shape)
    points = torch.rand(count, dimension, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return torch.sin(points @ waves * (2.2 / math.sqrt(dimension)) + 2 * math.pi * phases)


def get_unexplained_variance(arm, states, k):
    return float((arm(states, k) - states).square().sum() / (states - states.mean(0)).square().sum())


def test_pca_is_the_singular_value_decomposition():
    states = sample_manifold(500, 8) + 100
    centred = states.double() - states.double().mean(0)
    axes = torch.linalg.svd(centred, full_matrices=False).Vh[:5]
    expected = centred @ axes.T @ axes + states.double().mean(0)
    torch.testing.assert_close(PCA().fit(FitData(states))(states, 5), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("onednn", [False, True])
def test_a_gram_matrix_in_panels_is_the_whole_product(onednn, monkeypatch):
    monkeypatch.setattr(matmul, "is_onednn_enabled", lambda: onednn)
    rows = torch.randn(900, 700, generator=torch.Generator().manual_seed(0))
    expected = (rows.double().T @ rows.double()).float()
    torch.testing.assert_close(matmul.compute_gram(rows.split(400)), expected, atol=1e-3, rtol=0)


def test_fisher_has_the_least_error_in_its_metric():
    states, root = (
        sample_manifold(500, 8).double(),
        torch.randn(24, 24, generator=torch.Generator().manual_seed(0)),
    )
    metric = (root @ root.T).double()
    arm = Fisher(damping=0.1).fit(FitData(states.float(), metric.float()))
    factor = torch.linalg.cholesky(metric + 0.1 * metric.diagonal().mean() * torch.eye(24))
    min_error = float(torch.linalg.svdvals((states - states.mean(0)) @ factor)[6:].square().sum())
    assert float(((arm(states.float(), 6) - states) @ factor).square().sum()) == pytest.approx(
        min_error, rel=1e-4
    )


def test_random_follows_its_seed():
    states = sample_manifold(50, 3)
    first, again, other = (Random().fit(FitData(states, seed=seed))(states, 4) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.allclose(first, other)


@pytest.mark.parametrize(
    "arm, dimension",
    [
        (Autoencoder(), 2),
        (Autoencoder(), 4),
        (Chart(kernel="gaussian"), 4),
        (Chart(kernel="cauchy"), 2),
        # This sheet folds over in its leading directions. The default steps leave it at 5.
        (Chart(kernel="laplacian", steps=4000, anchors=512), 3),
    ],
)
def test_learned_arms_find_the_intrinsic_dimension(arm, dimension):
    data, fresh = FitData(sample_manifold(8000, dimension)), sample_manifold(1000, dimension, seed=1)

    def find_required_k(arm):
        return next(k for k in range(1, 25) if get_unexplained_variance(arm, fresh, k) <= 0.01)

    assert abs(find_required_k(arm.fit(data)) - dimension) <= 1
    assert find_required_k(PCA().fit(data)) >= dimension + 3


@pytest.mark.parametrize("name", ["autoencoder", "gaussian"])
@pytest.mark.parametrize("learning_rate", [0.003, 30.0])
def test_never_worse_than_fisher_on_held_out_states(name, learning_rate):
    """Gaussian states leave nothing to learn, and an excessive rate learns nothing."""
    noise = torch.randn(700, 24, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 2, 24)
    data = FitData(noise[:300], torch.eye(24), noise[300:])
    arm, linear = LEARNED[name](steps=100, learning_rate=learning_rate).fit(data), Fisher().fit(data)
    for k in range(1, 25):
        assert (
            get_unexplained_variance(arm, data.held_out, k)
            <= get_unexplained_variance(linear, data.held_out, k) + 1e-7
        )
    assert get_unexplained_variance(arm, data.held_out, 24) < 1e-9


class InterruptingCheckpoint:
    def __init__(self, saves, tensors=None):
        self.saves, self.tensors = saves, tensors

    def load(self):
        return self.tensors

    def save(self, tensors):
        self.tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self.saves -= 1
        if self.saves == 0:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def model_fit_data():
    model = model_factory.build("llama")
    acts = extract_activations(model, model_factory.sample_tokens(26 * 64), layer=1, ctx=64, n_eval_chunks=6)
    return {
        "states": acts.fit,
        "metric": fisher_metric(model, acts.fit_ids, layer=1),
        "kl": ChunkKL(model, acts.fit_ids, layer=1),
        "held_out_kl": ChunkKL(model, acts.eval_ids, layer=1),
    }


@pytest.mark.parametrize("saves", [3, 10, 11])
def test_a_resumed_fit_ends_as_an_uninterrupted_one(model_fit_data, saves, monkeypatch):
    arm, killed = (
        LEARNED["autoencoder"](steps=30, finetune_steps=6, patience=10),
        InterruptingCheckpoint(saves),
    )
    with pytest.raises(KeyboardInterrupt):
        arm.fit(FitData(**model_fit_data, checkpoint=killed))
    rest = InterruptingCheckpoint(100, killed.tensors)
    uninterrupted, eigh = arm.fit(FitData(**model_fit_data)), torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: (eigh(x)[0], -eigh(x)[1]))  # as other hardware may
    resumed = arm.fit(FitData(**model_fit_data, checkpoint=rest))
    torch.testing.assert_close(resumed.weights, uninterrupted.weights, atol=0, rtol=0)
    assert 100 - rest.saves == 12 - saves


def test_slow_checkpoints_are_saved_less_often(monkeypatch):
    clock = SimpleNamespace(now=0, saves=0)

    def save(tensors):
        clock.now, clock.saves = clock.now + 5, clock.saves + 1

    monkeypatch.setattr("igl.arms.learned.time", SimpleNamespace(monotonic=lambda: clock.now))
    data = FitData(sample_manifold(300, 2), checkpoint=SimpleNamespace(load=dict, save=save))
    LEARNED["autoencoder"](steps=20, patience=20).fit(data)
    assert clock.saves == 1


@torch.no_grad()
def test_finetuning_lowers_the_true_kl(model_fit_data):
    def loss(finetune_steps):
        arm = LEARNED["autoencoder"](steps=30, finetune_steps=finetune_steps).fit(FitData(**model_fit_data))
        return sum(float(model_fit_data["kl"](index, lambda states: arm(states, 32))) for index in range(20))

    assert loss(100) < loss(0)


@pytest.mark.parametrize("arm", [PCA(), LEARNED["autoencoder"](steps=50), LEARNED["cauchy"](steps=50)])
def test_a_saved_arm_loads_whole(arm, tmp_path):
    states, path = sample_manifold(600, 3), tmp_path / "arm.safetensors"
    fitted = arm.fit(FitData(states))
    igl.arms.save(fitted, path)
    loaded = igl.arms.load(path)
    assert loaded.encode(states, 4).shape == (600, 4)
    torch.testing.assert_close(loaded.decode(loaded.encode(states, 4)), fitted(states, 4))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(IGLConfigError, match="corrupt"):
        igl.arms.load(path)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: Chart(kernel="box"), "gaussian, laplacian, cauchy"),
        (lambda: Autoencoder(steps=-1), "steps"),
        (lambda: Autoencoder(finetune_steps=1).fit(FitData(sample_manifold(50, 2))), "FitData.kl"),
        (lambda: Fisher().fit(FitData(torch.ones(3, 2))), "fisher_metric"),
        (lambda: FitData(torch.full((3, 2), math.nan)), "NaN"),
    ],
)
def test_invalid_arguments_raise(make, cause):
    with pytest.raises(IGLConfigError, match=cause):
        make()


def test_a_sweep_of_every_arm_shares_its_chunks_and_saves_what_it_measured(cli):
    small = ("arm.steps=40", "arm.finetune_steps=4", "arm.batch_size=128", "data.shuffle=false")
    table = cli.run("arm=glob(*)", *small)
    assert table["arm"].nunique() == 5 and table["eval_hash"].nunique() == 1
    assert table["n_fit"].min() == 600 and 600 < table["n_fit"].max() < 200_000
    fits = cli.get_mtimes("*.safetensors")
    table = cli.run("arm=glob(*)", *small, "grid.ks=[16]")
    assert cli.get_mtimes("*.safetensors") == fits
    model = AutoModelForCausalLM.from_pretrained(cli.model)
    ids = torch.from_numpy(cli.read_chunks(table["eval_hash"].iloc[0]))
    for row in table.query("k == 16").itertuples():
        with patched(model, row.layer, igl.arms.load(row), row.k, keep_first=1), torch.no_grad():
            assert float(model(ids, labels=ids).loss.exp()) == pytest.approx(row.perplexity, rel=1e-4)


def test_editing_a_users_arm_or_its_helper_makes_new_cells(cli, tmp_path):
    directory = tmp_path / "lab"
    (directory / "arm").mkdir(parents=True)
    (directory / "arm" / "mine.yaml").write_text("_target_: my_arm.Mine")
    (directory / "my_arm.py").write_text(
        "from my_helper import ROWS\nfrom igl.arms import PCA, FitData\nclass Mine(PCA):\n"
        "    def fit(self, data):\n        return super().fit(FitData(data.states[:ROWS]))\n"
    )
    for rows in (100, 50):
        (directory / "my_helper.py").write_text(f"ROWS = {rows}")
        process = cli.start("--config-dir", str(directory), "arm=mine")
        assert process.wait() == 0, process.stdout.read()
    (directory / "out").mkdir()
    assert "as a config group" in cli.expect_error("--config-dir", str(directory))
    assert cli.read_table().query("k == 8")[["arm", "perplexity"]].nunique().tolist() == [2, 2]


SCALED = """
from dataclasses import dataclass, field
from igl.arms import Arm, FittedArm
import torch

@dataclass
class Scaled(FittedArm):
    scale: float = field(init={init}, default=1.0)
    def encode(self, states, k):
        return states[:, :k] * self.scale
    def decode(self, z):
        return torch.nn.functional.pad(z, (0, 64 - z.shape[1]))

class Mine(Arm):
    def fit(self, data):
        fitted = Scaled()
        fitted.scale = float("{scale}")
        return fitted
"""


def test_a_live_process_runs_an_arm_as_it_is_on_disk_and_as_it_was_fitted(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "lab" / "arm").mkdir(parents=True)
    (tmp_path / "lab" / "arm" / "mine.yaml").write_text("_target_: scaled_arm.Mine")
    source, arm = tmp_path / "lab" / "scaled_arm.py", ("--config-dir", str(tmp_path / "lab"), "arm=mine")
    for scale in (1, 0.5):
        source.write_text(SCALED.format(init=True, scale=scale))
        table = cli.run(*arm)
    assert table.query("k == 8")["perplexity"].nunique() == 2
    for init, scale, cause in ((False, 0.5, "saved and loaded"), (True, "inf", "finite JSON")):
        source.write_text(SCALED.format(init=init, scale=scale))
        assert cause in cli.expect_error(*arm)
