"""Moves GPT-2 and Llama-family models between Hugging Face's format and job folders."""
