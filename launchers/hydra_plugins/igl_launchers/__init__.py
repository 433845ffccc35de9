"""igl's Hydra plugins. Hydra imports them in every app, so they import igl's heavier parts only when run."""
