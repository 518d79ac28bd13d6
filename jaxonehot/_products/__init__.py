"""Products whose derivatives are exact at zeros."""

__all__: list[str] = []
