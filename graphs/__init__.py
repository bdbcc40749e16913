"""Compiling and capturing functions of ops. Nothing here knows a model."""

from . import opaque as opaque
