"""The kernels that train what lies between convolutions."""
