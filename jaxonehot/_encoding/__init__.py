"""One-hot and multi-hot inputs, from raw labels to the loss."""

__all__: list[str] = []
