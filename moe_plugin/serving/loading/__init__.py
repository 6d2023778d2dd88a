"""Takes over an engine's MoE layers while it loads a model, and builds their experts."""
