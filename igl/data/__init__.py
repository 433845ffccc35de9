"""From a corpus to a `TokenizedDataset`. Importing it loads neither torch nor huggingface_hub."""
