"""How the transformers library names the layers and the tensors of each architecture."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np


@dataclasses.dataclass(frozen=True)
class Naming:
    """How the transformers library names the layers of one architecture.

    Attributes:
        stack: the path under which our blocks are stacked.
        blocks: the name of its list of blocks.
        in_blocks: its name for each path inside a block.
        others: its name for each other path.
        prefix: what it puts before the encoder's names, in a model with a head.
    """

    stack: str
    blocks: str
    in_blocks: Mapping[str, str]
    others: Mapping[str, str]
    prefix: str = ""

    def is_stacked(self, path: str) -> bool:
        return path.startswith(f"{self.stack}/")

    def knows(self, path: str) -> bool:
        return path in self.others or path.removeprefix(f"{self.stack}/") in self.in_blocks

    def modules(self, path: str, depth: int) -> list[str]:
        """Its name for the layer at `path` in each block, or for the one outside the blocks."""
        if not self.is_stacked(path):
            return [self.others[path]]
        name = self.in_blocks[path.removeprefix(f"{self.stack}/")]
        return [f"{self.blocks}.{i}.{name}" for i in range(depth)]

    def block_of(self, tensor: str) -> int | None:
        found = re.search(rf"{re.escape(self.blocks)}\.(\d+)\.", tensor)
        return int(found[1]) if found else None

    def tensors(self, path: str, weight: np.ndarray) -> dict[str, np.ndarray]:
        """Views of our weight at `path`, with the name and the axes that each has in a file."""
        owner, name = owner_and_name(path)
        suffix = "weight" if name in ("w", "scale") else "bias"
        rows = weight if self.is_stacked(owner) else weight[None]
        pairs = zip(self.modules(owner, len(rows)), rows, strict=True)
        is_table = owner.startswith("embeddings")  # PyTorch's other matrices are (out, in)
        return {f"{module}.{suffix}": row if is_table else row.T for module, row in pairs}


def owner_and_name(path: str) -> tuple[str, str]:
    """The path of a weight's layer, and its name there. `query_bias` belongs to `query`."""
    owner, _, name = path.replace("_bias", "/bias").replace("_scale", "/scale").rpartition("/")
    return owner, name


LLAMA = Naming(
    stack="decoder/block",
    blocks="model.layers",
    in_blocks={
        "attention/norm": "input_layernorm",
        "attention/heads/query": "self_attn.q_proj",
        "attention/heads/key": "self_attn.k_proj",
        "attention/heads/value": "self_attn.v_proj",
        "attention/heads/output": "self_attn.o_proj",
        "attention/heads/query_norm": "self_attn.q_norm",
        "attention/heads/key_norm": "self_attn.k_norm",
        "feed_forward/norm": "post_attention_layernorm",
        "feed_forward/gate": "mlp.gate_proj",
        "feed_forward/up": "mlp.up_proj",
        "feed_forward/down": "mlp.down_proj",
    },
    others={"embeddings": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
)
BERT = Naming(
    stack="encoder/block",
    blocks="encoder.layer",
    in_blocks={
        "attention/heads/query": "attention.self.query",
        "attention/heads/key": "attention.self.key",
        "attention/heads/value": "attention.self.value",
        "attention/heads/output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward/up": "intermediate.dense",
        "feed_forward/down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    others={
        "embeddings/words": "embeddings.word_embeddings",
        "embeddings/positions": "embeddings.position_embeddings",
        "embeddings/segments": "embeddings.token_type_embeddings",
        "embeddings_norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
        "classifier/lora_pooler": "pooler.dense",
        "classifier/lora_logits": "classifier",
    },
    prefix="bert.",
)
_ROBERTA_HEAD = {
    "classifier/lora_hidden": "classifier.dense",
    "classifier/lora_logits": "classifier.out_proj",
}
ROBERTA = dataclasses.replace(BERT, others={**BERT.others, **_ROBERTA_HEAD}, prefix="roberta.")


def under_head(prefix: str, module: str) -> str:
    """The name that a module or a tensor has in a model with a head."""
    return module if module.startswith("classifier") else prefix + module
