"""The ways of scoring a model. Each is registered in `config.registry`."""
