"""Every scheme, by the name that a recipe or a stored file gives it."""

from quantui.core.scheme import IntScheme, Scheme

WEIGHT_TYPES: dict[str, type[Scheme]] = {
    IntScheme.weight_type: IntScheme,
}
