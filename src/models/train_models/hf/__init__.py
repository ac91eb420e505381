"""Our models under the configs and tensor names of Hugging Face. Only `weights` imports torch."""
