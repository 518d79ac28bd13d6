"""What every other part needs.

- `ids.py` has the rules for ids, padding and bad ids, and their checks.
- `arrays.py`, `trees.py` and `derivatives.py` have tools for arrays, pytrees and custom rules.
- `sharding.py` lets one piece of array code run on any mesh.
- `models.py` takes Equinox and NNX models apart.
- `containers.py` reads lists and NumPy arrays, and `dataframes.py` pandas, Arrow and Polars.
"""
