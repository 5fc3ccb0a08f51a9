"""Errors, files, the cache, progress and options, which every other layer uses."""
