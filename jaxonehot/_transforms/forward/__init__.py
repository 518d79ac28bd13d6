"""The passes over the program of the loss itself."""
