"""Readers for detection and classification data sets, and the demo scenes."""
