"""Fused attention kernels, and the choice among them on the device at hand."""
