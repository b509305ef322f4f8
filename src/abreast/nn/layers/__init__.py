"""Layers that compute."""

from abreast.nn.layers._documents import may_see, token_positions
from abreast.nn.layers._linear import LECUN_NORMAL, Dense, along
from abreast.nn.layers._lora import LoRA, layers_of_type, with_adapters, without_adapters
from abreast.nn.layers._normalization import safe_to_batch
from abreast.nn.layers._rotary import Rotary, frequencies
