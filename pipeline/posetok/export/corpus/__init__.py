"""A run as documents to train on, for the text and Megatron exports: captions, splits, cutting."""
