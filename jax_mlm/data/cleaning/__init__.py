"""Filtering, decontamination and deduplication. Only `job.py` can be imported without the extra `cluster`."""
