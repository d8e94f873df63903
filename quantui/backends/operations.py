"""Mirrors kernels/graph.h."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_float, c_int, c_int64, c_void_p
from enum import IntEnum

from quantui.backends.library import Matrix, Table

Kind = IntEnum(
    "Kind",
    "LOOKUP INPUT TURNS NORM SCALE SUM GATE ROTATE JOIN ROUTE REMEMBER LINEAR MLP EXPERTS ATTEND CONVOLVE RECUR",
    start=0,
)
LoadExpert = CFUNCTYPE(None, c_int)


def _all(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = _all(c_int, "start stride offset width")


class Operation(Structure):
    _fields_ = (("kind", c_int), ("output", Rows), ("inputs", Rows * 5), ("settings", c_void_p))


class Activation(Structure):
    _fields_ = (("curve", c_int), *_all(c_float, "alpha limit"))


class Input(Structure):
    """It has no settings."""


class Lookup(Structure):
    _fields_ = (("table", POINTER(Table)), ("picture_factor", c_float), ("picture_row", c_int))


class Turns(Structure):
    _fields_ = (("frequencies", c_void_p * 2), ("factors", c_float * 2), ("axes", POINTER(c_int)))


class Norm(Structure):
    _fields_ = (("gains", c_void_p), ("size", c_int), ("epsilon", c_float))


class Scale(Structure):
    _fields_ = (("gains", c_void_p), ("count", c_int))


class Sum(Structure):
    _fields_ = (("factors", c_float * 2),)


class Rotate(Structure):
    _fields_ = (("head_dim", c_int), ("neighbours", c_bool))


class Join(Structure):
    _fields_ = (("runs", c_int),)


class Route(Structure):
    _fields_ = (
        *_all(c_void_p, "bias gains"),
        *_all(c_int, "groups kept_groups"),
        *_all(c_float, "epsilon factor"),
        *_all(c_bool, "sigmoid normalized"),
    )


class Linear(Structure):
    _fields_ = (("matrix", Matrix), ("with_next", c_bool))


class Mlp(Structure):
    _fields_ = _all(Matrix, "gate up down")


class Experts(Structure):
    _fields_ = (("mlps", POINTER(Mlp)), ("load", LoadExpert), ("count", c_int), ("activation", Activation))


class PageFormat(Structure):
    _fields_ = (*_all(c_int, "key_dim value_dim"), *_all(c_bool, "latent in_bytes"))


class Cache(Structure):
    _fields_ = (*_all(c_int64, "offset page_stride"), ("format", PageFormat), *_all(c_int, "heads window ring"))


class Attend(Structure):
    _fields_ = (("cache", POINTER(Cache)), ("sinks", c_void_p), ("scale", c_float), ("sees_ahead", c_bool))


class Convolve(Structure):
    _fields_ = (*_all(c_void_p, "taps bias"), ("offset", c_int64), ("count", c_int), ("activation", Activation))


class Recur(Structure):
    _fields_ = (*_all(c_void_p, "decays step_bias"), ("offset", c_int64), ("key_heads", c_int))


class Network(Structure):
    _fields_ = (
        ("operations", POINTER(Operation)),
        ("carried", POINTER(Rows)),
        *_all(c_int, "count narrowing carried_count workspace"),
    )


class Placed(Structure):
    _fields_ = (("row", c_void_p), ("places", c_int * 3), ("ahead", c_int))


class Segment(Structure):
    _fields_ = (
        *_all(c_void_p, "pages state"),
        *_all(c_int, "position count outputs settled settle_to"),
        ("stretched", c_bool),
        ("placed", POINTER(Placed)),
    )
