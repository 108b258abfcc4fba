"""The drift check: DDP's replicas must stay equal. It compares checksums of the weights."""
