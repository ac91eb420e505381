"""Token data: the built-in text, Megatron's indexed datasets, and a rank's batches."""

# Text as bytes has one more token, which ends a document.
BYTE_END_OF_DOCUMENT = 256
BYTE_VOCAB_SIZE = 257
