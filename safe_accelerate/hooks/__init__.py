"""The patches that all features share, on accelerate, torch.distributed and data loaders. They emit the events."""
