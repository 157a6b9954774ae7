"""The runtimes that build, run, time and inspect a model."""
