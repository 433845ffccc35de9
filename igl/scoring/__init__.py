"""Project states, finish the model, and reduce its logits to losses."""
