"""The passes over the program that JAX derives for the gradient."""
