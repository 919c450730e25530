"""Start a model's rows for the pose tokens from their geometry."""

from typing import Any

from posetok.codec.embeddings import embeddings
from posetok.codec.grammar import Grammar
from posetok.errors import UsageError
from posetok.sampling.model_ids import ModelIds


def init_embeddings(model: Any, tokenizer: Any, grammar: Grammar) -> None:
    """Put the rows of `posetok export embeddings` into a Hugging Face model, in place.

    They get the mean and the spread of the model's other rows, which stay as they are. An output
    layer that is not tied to the input gets them too.
    """
    ids = ModelIds(grammar, tokenizer).of_tags.tolist()
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    for weight in {id(layer.weight): layer.weight.data for layer in layers if layer}.values():
        if len(weight) <= max(ids):
            raise UsageError(
                f"the model has {len(weight)} rows, fewer than the tokenizer has tokens. "
                "Call model.resize_token_embeddings(len(tokenizer))"
            )
        others = sorted(set(tokenizer.get_vocab().values()).difference(ids))
        own = weight[others if len(others) > 1 else ids].float()
        mean = own.mean(dim=0)
        rows = own.new_tensor(embeddings(grammar, weight.shape[1]))
        weight[ids] = (mean + rows * (own - mean).std()).to(weight.dtype)
