defaults:
  - sweep_schema
  - model: distilgpt2
  - data: pydoc
  - arm: pca
  - grid: search
  - override hydra/sweeper: cells
  - override hydra/launcher: local
  - override hydra/hydra_logging: none
  - _self_

hydra:
  sweep:
    dir: ${out}/hydra
  help:
    app_name: igl sweep
    template: |
      usage: igl sweep [KEY=VALUE[,VALUE...] ...] [--config-dir DIR] [--cfg job]

      Finds the dimension that each layer needs, and writes OUT/results.parquet.

        igl sweep model=gpt2 layer=all arm=pca,chart
        igl sweep model.name=ORG/NAME data=file data.path=my.txt layer=0,3,-1 out=outputs/mine
        igl sweep model=gpt2 hydra/launcher=slurm hydra.launcher.partition=gpu

      == Presets (GROUP=NAME) ==
      $APP_CONFIG_GROUPS
      hydra/launcher: local, slurm, slurm_cpu, slurm_gpu

      == Settings (KEY=VALUE) ==
      $CONFIG
