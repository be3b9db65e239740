//! One training example, as token ids.

/// One unpadded training example.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// What a decoder-only model reads, or the source of an encoder-decoder.
    pub input_ids: Vec<u32>,
    /// The tokens to learn; `None` is left out of the loss, as -100 is in transformers.
    ///
    /// For a decoder-only model they are as many as `input_ids` and unshifted: position `i` is predicted from the
    /// inputs before it. For an encoder-decoder they are the target, of their own length.
    pub labels: Vec<Option<u32>>,
}
