"""What `torch.compile` runs between the convolutions of a model that trains."""
