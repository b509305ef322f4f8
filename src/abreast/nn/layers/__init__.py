"""Layers that compute."""

from abreast.nn.layers._linear import LECUN_NORMAL
