defaults:
  - /hydra/igl_arm@_here_: autoencoder
  - _self_

_target_: igl.arms.Autoencoder
