"""Where text comes from: files, the Hugging Face Hub, TFDS and the built-in corpus."""
