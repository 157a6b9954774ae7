"""Calibration, and writing a plan into a graph."""
