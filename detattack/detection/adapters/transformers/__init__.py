"""The object detectors of Hugging Face transformers."""
