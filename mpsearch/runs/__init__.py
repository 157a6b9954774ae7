"""Runs and builds from start to finish, and their folders."""
