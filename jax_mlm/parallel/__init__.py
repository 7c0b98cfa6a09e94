"""Devices, hosts and sharding."""
