"""Layers: immutable descriptions that compose, with shapes inferred and weights kept apart."""

from abreast.nn.combinators._composition import (
    Bidirectional,
    Branch,
    Parallel,
    Residual,
    Serial,
    SerialWithSideOutputs,
)
from abreast.nn.combinators._control import (
    BatchLeadingAxes,
    Cache,
    Chunk,
    Cond,
    Remat,
    Scan,
    Switch,
)
from abreast.nn.combinators._stack import (
    Add,
    Concatenate,
    Drop,
    Dup,
    Gate,
    Multiply,
    Select,
    Split,
    SubtractTop,
    Swap,
)
from abreast.nn.core._errors import LayerError
from abreast.nn.core._layer import Fn, Layer, check_shape_agreement, transform
from abreast.nn.core._lift import lift
from abreast.nn.core._model import Model
from abreast.nn.core._scope import Scope
from abreast.nn.core._shapes import eval_shape
from abreast.nn.layers._activations import (
    Elu,
    Gelu,
    LeakyRelu,
    LogSoftmax,
    Relu,
    Selu,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Tanh,
)
from abreast.nn.layers._attention import Attention, AttentionHead
from abreast.nn.layers._cache import KVCache
from abreast.nn.layers._linear import Conv, Dense, Embedding
from abreast.nn.layers._lora import LoRA, add_lora, merge_lora
from abreast.nn.layers._normalization import BatchNorm, Dropout, LayerNorm, RMSNorm
from abreast.nn.layers._pooling import AvgPool, Flatten, MaxPool
from abreast.nn.layers._recurrent import GRU, LSTM, GRUCell, LSTMCell
from abreast.nn.many._ensemble import Ensemble
from abreast.nn.many._experts import Experts, balance_loss
from abreast.nn.many._members import Shared
from abreast.nn.many._mixed_lora import mix_lora
from abreast.nn.many._multihead import MultiHead
from abreast.nn.many._repeat import Repeat
from abreast.nn.many._reversible import Reversible
from abreast.nn.transforms._control_flow import (
    associative_scan,
    cond,
    fori_loop,
    scan,
    switch,
    while_loop,
)
from abreast.nn.transforms._functions import grad, jit, named_call, remat, value_and_grad, vmap

__all__ = [
    "GRU",
    "LSTM",
    "Add",
    "Attention",
    "AttentionHead",
    "AvgPool",
    "BatchLeadingAxes",
    "BatchNorm",
    "Bidirectional",
    "Branch",
    "Cache",
    "Chunk",
    "Concatenate",
    "Cond",
    "Conv",
    "Dense",
    "Drop",
    "Dropout",
    "Dup",
    "Elu",
    "Embedding",
    "Ensemble",
    "Experts",
    "Flatten",
    "Fn",
    "GRUCell",
    "Gate",
    "Gelu",
    "KVCache",
    "LSTMCell",
    "Layer",
    "LayerError",
    "LayerNorm",
    "LeakyRelu",
    "LoRA",
    "LogSoftmax",
    "MaxPool",
    "Model",
    "MultiHead",
    "Multiply",
    "Parallel",
    "RMSNorm",
    "Relu",
    "Remat",
    "Repeat",
    "Residual",
    "Reversible",
    "Scan",
    "Scope",
    "Select",
    "Selu",
    "Serial",
    "SerialWithSideOutputs",
    "Shared",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Softplus",
    "Split",
    "SubtractTop",
    "Swap",
    "Switch",
    "Tanh",
    "add_lora",
    "associative_scan",
    "balance_loss",
    "check_shape_agreement",
    "cond",
    "eval_shape",
    "fori_loop",
    "grad",
    "jit",
    "lift",
    "merge_lora",
    "mix_lora",
    "named_call",
    "remat",
    "scan",
    "switch",
    "transform",
    "value_and_grad",
    "vmap",
    "while_loop",
]
