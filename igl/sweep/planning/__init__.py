"""From configs to keyed cells. Importing it loads neither torch nor huggingface_hub."""
