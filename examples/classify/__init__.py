"""Classifies a photograph with ResNet-18, every convolution fused and run by convengine."""
