"""Tensors, problems, and the machinery that finds an implementation for a problem and runs it."""
