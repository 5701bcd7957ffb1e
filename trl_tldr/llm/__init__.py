"""Asking a language model, local or served, and keeping its answers."""
