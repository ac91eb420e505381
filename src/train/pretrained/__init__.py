"""Start from a Hugging Face model: its files, its architecture and its weights."""
