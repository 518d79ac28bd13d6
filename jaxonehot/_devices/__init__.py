"""Data, losses and tables on several devices."""

__all__: list[str] = []
