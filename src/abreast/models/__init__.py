"""Pretrained models."""

from abreast.models._bert_files import load_bert

__all__ = ["load_bert"]
