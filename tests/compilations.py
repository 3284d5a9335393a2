"""Count what XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Yield a list that gains the name of each program compiled within the block."""
    names = []

    def listen(event, duration, fun_name=None, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
