//! Real tokenizers.
