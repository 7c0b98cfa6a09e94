"""One set of file readers, for training and inference alike."""
