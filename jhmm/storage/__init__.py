"""Models in files: one .npz each, with no pickle."""
