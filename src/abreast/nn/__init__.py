"""Layers: immutable descriptions that compose, with shapes inferred and weights kept apart."""

from abreast.nn._activations import (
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
from abreast.nn._attention import Attention, AttentionHead
from abreast.nn._combinators import (
    Bidirectional,
    Branch,
    Parallel,
    Residual,
    Serial,
    SerialWithSideOutputs,
)
from abreast.nn._control_flow import associative_scan, cond, fori_loop, scan, switch, while_loop
from abreast.nn._control_layers import BatchLeadingAxes, Cache, Chunk, Cond, Remat, Scan, Switch
from abreast.nn._errors import LayerError
from abreast.nn._layer import Fn, Layer, check_shape_agreement, transform
from abreast.nn._lift import lift
from abreast.nn._linear import Conv, Dense, Embedding
from abreast.nn._lora import LoRA, add_lora
from abreast.nn._many import Ensemble, Experts, MultiHead, Repeat, balance_loss
from abreast.nn._member_kinds import Shared
from abreast.nn._model import Model
from abreast.nn._normalization import BatchNorm, Dropout, LayerNorm, RMSNorm
from abreast.nn._pooling import AvgPool, Flatten, MaxPool
from abreast.nn._recurrent import GRU, LSTM, GRUCell, LSTMCell
from abreast.nn._reversible import Reversible
from abreast.nn._scope import Scope
from abreast.nn._shapes import eval_shape
from abreast.nn._stack_layers import (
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
from abreast.nn._transforms import grad, jit, named_call, remat, value_and_grad, vmap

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
    "named_call",
    "remat",
    "scan",
    "switch",
    "transform",
    "value_and_grad",
    "vmap",
    "while_loop",
]
