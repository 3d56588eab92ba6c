"""The datasets that ship with carsbench, their downloads, and the simulator."""
