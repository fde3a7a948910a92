"""From a call on arrays to the launch of a kernel."""
