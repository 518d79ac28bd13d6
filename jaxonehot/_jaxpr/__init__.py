"""Reading, analysing and replaying jaxprs, and all else that knows JAX's versions or its insides.

Whatever a new release of JAX can break is here, and has a test in `tests/jaxpr/` that then fails.
"""
