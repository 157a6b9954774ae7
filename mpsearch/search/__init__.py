"""Proposing plans, measuring them and choosing the winner."""
