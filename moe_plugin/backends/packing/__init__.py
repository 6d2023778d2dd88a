"""Packs weights for every back end, with the codecs that are compiled for the CPU."""
