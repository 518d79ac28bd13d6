"""Reading and replaying jaxprs: the one interpreter, and what differs between JAX versions."""
