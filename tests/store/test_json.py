"""Records are strict JSON, for any setting or score."""

import math
from dataclasses import dataclass

import pytest
import torch
from released import PROJECT
from synthetic import write_cell

import igl.arms
from igl import IGLConfigError
from igl.arms import FittedArm
from igl.results import load
from igl.store.files import read_json, write_json


@dataclass
class Identity(FittedArm):
    value: object

    def encode(self, states, k):
        return states[:, :k]

    def decode(self, z):
        return z


@pytest.mark.parametrize("name", ["cell.json", "fit.json", "error.json"])
def test_released_records_are_rewritten_byte_for_byte(name, tmp_path):
    paths = list(PROJECT.glob(f"out/cells/*/{name}"))
    assert paths
    for path in paths:
        write_json(tmp_path / name, read_json(path))
        assert (tmp_path / name).read_bytes() == path.read_bytes()


def test_floats_and_text_round_trip(tmp_path):
    record = {"floats": [0.1, 1e-7, 1e16, 5e-324, math.pi], "text": 'é 中 "\\\n\0', "integer": 2**63 - 1}
    write_json(tmp_path / "record.json", record)
    assert read_json(tmp_path / "record.json") == record
    assert "é 中".encode() in (tmp_path / "record.json").read_bytes()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_number_is_never_written(value, tmp_path):
    write_json(tmp_path / "record.json", {"values": [1.0]})
    with pytest.raises(ValueError, match="JSON"):
        write_json(tmp_path / "record.json", {"values": [value]})
    assert read_json(tmp_path / "record.json") == {"values": [1.0]}
    with pytest.raises(IGLConfigError, match="finite JSON values"):
        igl.arms.save(Identity([value]), tmp_path / "arm.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["record.json"]


@pytest.mark.parametrize("value", [{1: "a"}, [(1, 2)], {"a"}, "\ud800", [torch.ones(1)]], ids=ascii)
def test_arm_field_that_json_would_change_is_refused(value, tmp_path):
    with pytest.raises(IGLConfigError, match="cannot save the field value"):
        igl.arms.save(Identity(value), tmp_path / "arm.safetensors")


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
def test_point_with_a_non_finite_number_is_reported_as_damaged(constant, tmp_path):
    paths = write_cell(tmp_path, ks=(8, 16)).directory.iterdir()
    (path,) = (path for path in paths if '"k":8' in path.read_text())
    path.write_text(path.read_text().replace('"top1_agreement":0.9', f'"top1_agreement":{constant}'))
    table = load(tmp_path)
    assert table["k"].tolist() == [16] and f"{constant} is not a JSON value" in table["error"][0]


@pytest.fixture
def scaling_arm(write_user_arm):
    """Overrides for a user arm with a setting of any type, and a scale for its reconstruction."""
    source = """
from igl.arms import PCA, Arm, LinearMap

class Scaling(Arm):
    def __init__(self, limit, scale):
        self.scale = scale

    def fit(self, data):
        pca = PCA().fit(data)
        return LinearMap(pca.mean, pca.encoder, pca.decoder * self.scale)
"""
    return write_user_arm("scaling", "_target_: scaling.Scaling\nlimit: 1\nscale: 1", source)


def test_settings_outside_json_and_int64_keep_their_cells_distinct(cli, scaling_arm):
    cells = cli.run(*scaling_arm, f"arm.limit=inf,nan,{10**20}").drop_duplicates("cell")
    assert cells.set_index("arm")["arm.limit"].fillna("null").to_dict() == {
        f"scaling[limit={10**20}]": str(10**20),
        "scaling[limit=Infinity]": "null",
        "scaling[limit=NaN]": "null",
    }
    assert "grid.step must be" in cli.expect_error("grid=search", f"grid.step={10**20}")


def test_overflowing_explained_variance_is_null(cli, scaling_arm):
    table = cli.run(*scaling_arm, "arm.scale=1e19", "layer=2")
    assert table["explained_variance"].isna().all() and table["perplexity"].notna().all()
