"""Questions to ask of a model."""
