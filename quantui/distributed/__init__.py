"""A job on the workers of a Ray cluster. Only `options` may be imported without the `ray` extra."""
