"""Settings: their schemas, presets, validation and labels."""
