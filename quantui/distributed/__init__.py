"""A job spread over the workers of a Ray cluster. Only `request` may be imported without the `ray` extra."""
