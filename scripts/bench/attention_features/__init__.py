"""Suites for what attention can do beside masks of blocks."""
