"""Layers made of many members."""

from abreast.nn.many._mixed_lora import Mixed, mixed_adapters
