"""Pretrained models, and their adapters as files."""

from abreast.models._bert_files import load_bert
from abreast.models._generate import Generated, generate
from abreast.models._llama import next_token_loss
from abreast.models._llama_files import load_llama
from abreast.models._peft import load_peft
from abreast.models._peft_saving import save_peft

__all__ = [
    "Generated",
    "generate",
    "load_bert",
    "load_llama",
    "load_peft",
    "next_token_loss",
    "save_peft",
]
