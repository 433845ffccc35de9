defaults:
  - /hydra/igl_arm@_here_: fisher
  - _self_

_target_: igl.arms.Fisher
