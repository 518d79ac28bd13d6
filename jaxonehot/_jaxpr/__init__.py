"""Reading, analysing and replaying jaxprs, and all else that knows JAX's versions or its insides.

Running and analysing a program:

- `interpreter.py` replays a jaxpr, with a handler of your choice for each equation.
- `control_flow.py` describes the primitives that hold programs, such as `scan`, and inlines them.
  `rebuilding.py` makes such an equation again around rewritten bodies.
- `analysis.py` is abstract interpretation, forwards and backwards, and constant folding.

What is known of each primitive:

- `primitives.py` has one record for each, which points to the rules below.
- `row_rules.py` says whether a primitive treats each row alone, and `custom_derivatives.py` does
  the same for a function with a derivative rule of its own.
- `move_rules.py` says where each entry comes from, for the primitives that move rows.
- `gather_spec.py` gives one form to all the ways of reading or writing part of an array.

What JAX does not publish. A new release can break these, and a test in `tests/jaxpr/` then fails:

- `compat.py` knows how a jaxpr is laid out, and `tracers.py` which trace a value belongs to.
- `sources.py` finds the user's line behind an equation.
- `call_stack.py` finds out which operator or transform is calling a wrapped array.
"""
