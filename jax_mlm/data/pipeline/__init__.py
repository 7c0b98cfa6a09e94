"""From cached tokens to batches: shuffling, packing and prefetching."""
