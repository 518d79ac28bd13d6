"""One flat vector with names."""

__all__: list[str] = []
