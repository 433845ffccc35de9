"""The sweep's structured configs."""

from dataclasses import dataclass, field
from typing import Any

from igl.config.arms import AutoencoderSettings, ChartSettings, FisherSettings
from igl.validation import DEFAULT_TOLERANCES

MISSING: Any = "???"  # OmegaConf's marker of a required value; importing it would slow `igl.results`
DTYPES = ("float32", "bfloat16", "float16")


@dataclass
class ModelConfig:
    name: str = MISSING  # a Hub id or a directory
    revision: str | None = None  # a branch, tag or commit on the Hub
    dtype: str = "float32"  # or bfloat16, float16, or auto for the checkpoint's own
    device: str = "auto"  # a GPU where there is one; or cpu, cuda, cuda:1
    device_map: str | None = None  # accelerate's, such as auto, for a model too large for one device
    max_memory: list[str] | None = None  # per device, for device_map: [0:70GiB,cpu:200GiB]
    attention: str | None = None  # transformers' attn_implementation
    trust_remote_code: bool = False


@dataclass
class DataConfig:
    kind: str = MISSING  # pydoc (which depends on the Python version), file or hub; text in `igl.measure`
    path: str | None = None  # file: a file, a directory or a glob
    name: str | None = None  # hub: the data set, with its config, split and revision
    config: str | None = None
    split: str = "test"
    revision: str | None = None
    fit_path: str | None = None  # a separate text to fit on
    column: str = "text"
    encoding: str = "utf-8-sig"
    delimiter: str | None = None  # of CSV files; by default, the one in the header
    quoted: bool = True  # false for a CSV or TSV file in which a quotation mark is just text
    separator: str = "\n\n"  # joins rows and files
    skip_empty: bool = True  # leave out empty rows
    max_chars: int = 16_000_000  # a longer corpus is sampled (ids, for .npy)
    ctx: int = 512  # tokens in a chunk
    n_eval_chunks: int | str = 20  # or all, with fit_path; for chats, a budget of this many times ctx tokens
    n_fit: int = 20000  # states to fit on; an arm's own n_fit may raise it
    shuffle: bool = True  # false takes the first chunks for evaluation, and the next ones for the fit
    seed: int = 42  # selects the chunks and draws the fit positions
    max_chunks: int | str | None = None  # in all; null for just enough, or all
    keep_first: int = 1  # leading positions that stay unprojected and out of the fit
    prefix: str | None = None  # the text that begins each chunk; by default, the model's BOS
    score: str = "auto"  # the assistant's or the completion's tokens where rows have them; or all


@dataclass
class GridConfig:
    kind: str = MISSING  # search or list
    ks: list[int] | None = None  # giving them chooses list
    step: int = 8  # the search's resolution


@dataclass
class SweepConfig:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    layer: int | str = "all"  # a block, negative from the end, or all
    site: str = "hidden_states"  # or residual, which is before the final norm in the last layer
    arm: Any = MISSING
    grid: GridConfig = field(default_factory=GridConfig)
    tolerances: list[float] = field(default_factory=lambda: list(DEFAULT_TOLERANCES))
    kl_budgets: list[float] = field(default_factory=list)  # nats per token; the search finds these k too
    seed: int = 42  # of the arm's fit
    precision: str = "exact"  # or fast: bf16 matmuls, where the device has them
    out: str = "outputs/default"
    cache: str = "${out}/cache"
    dry_run: bool = False


@dataclass(kw_only=True)
class ArmConfig:
    _target_: str = MISSING


@dataclass(kw_only=True)
class FisherConfig(FisherSettings, ArmConfig):
    pass


@dataclass(kw_only=True)
class ChartConfig(ChartSettings, ArmConfig):
    n_fit: int = 200_000


@dataclass(kw_only=True)
class AutoencoderConfig(AutoencoderSettings, ArmConfig):
    n_fit: int = 200_000


SECTION_SCHEMAS: dict[str, Any] = {"model": ModelConfig, "data": DataConfig, "grid": GridConfig}
_ARM_CONFIGS = {"Fisher": FisherConfig, "Chart": ChartConfig, "Autoencoder": AutoencoderConfig}
ARM_SCHEMAS = {f"igl.arms.{name}": schema for name, schema in _ARM_CONFIGS.items()}


@dataclass
class LocalConfig:
    _target_: str = "hydra_plugins.igl_launchers.launchers.CellLauncher"
    workers: int | None = None  # processes; null for one on each visible GPU, or one in all


@dataclass
class Resources:
    """A job's `sbatch` options. Null is the cluster's default, or in an override the main value."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    comment: str | None = None
    timeout_min: int | None = None
    cpus_per_task: int | None = None
    mem_gb: float | None = None
    gpus_per_node: int | None = None
    gres: str | None = None
    setup: list[str] | None = None  # shell lines that run before the job
    additional_parameters: dict[str, Any] = field(default_factory=dict)  # further #SBATCH options


@dataclass
class SlurmConfig(Resources):
    _target_: str = "hydra_plugins.igl_launchers.launchers.CellLauncher"
    name: str = "igl"  # begins the jobs' names
    timeout_min: int | None = 60
    array_parallelism: int = 256
    cells_per_job: int = 1
    max_num_timeout: int = 3  # requeues at the time limit
    max_requeues: int = 20  # requeues for any reason
    detach: bool = False
    prepare: Resources = field(default_factory=Resources)
    collect: Resources = field(default_factory=lambda: Resources(timeout_min=15, cpus_per_task=1))
