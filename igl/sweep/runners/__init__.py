"""Run a plan's stages on this machine or on Slurm. Importing it loads neither torch nor huggingface_hub."""
