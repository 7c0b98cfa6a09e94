"""Devices, hosts, sharding and attention kernels."""
