defaults:
  - /hydra/igl_arm@_here_: plain
  - _self_

_target_: igl.arms.Random
