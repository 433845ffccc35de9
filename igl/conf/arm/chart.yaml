defaults:
  - /hydra/igl_arm@_here_: chart
  - _self_

_target_: igl.arms.Chart
