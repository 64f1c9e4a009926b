"""Measurements. docs/performance.md has the results, and how to run each part."""
