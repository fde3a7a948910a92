"""The kernels for quantized convolutions, which are in C, in the folder `kernels`."""
