"""Fetches parts of files from Hugging Face, and builds folders that lack the routed experts."""
