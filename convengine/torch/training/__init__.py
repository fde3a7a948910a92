"""What `torch.compile` runs for the fused layers of a model that trains."""
