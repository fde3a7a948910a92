"""The values that describe a pass. Nothing here has a device or an array."""
