"""Streaming statistics, and the methods that turn them into ranges."""
