//! One training example, as token ids.

/// One unpadded training example. What it needs follows from the model's [`Task`](crate::Task).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// What the model reads; for an encoder-decoder, the source.
    pub input_ids: Vec<u32>,
    /// The tokens to learn; `None` is left out of the loss, as -100 is in transformers.
    ///
    /// For a decoder-only model they are as many as `input_ids` and unshifted: position `i` is predicted from the
    /// inputs before it. For masked words and tokens' classes they are as many too,
    /// and position `i` is predicted from all inputs. For an
    /// encoder-decoder they are the target, of their own length. A classifier of samples has none.
    pub labels: Vec<Option<u32>>,
    /// For BERT, the sentence that each token belongs to. Empty means that all are of type 0.
    pub token_types: Vec<u32>,
    /// The class to learn. In pre-training, 0 if the second sentence follows the first, and 1 if it is a random one.
    pub class: Option<u32>,
    /// In regression, the number to learn.
    pub value: Option<f32>,
}

impl Sample {
    /// A sample with no token types and no class.
    pub fn new(input_ids: Vec<u32>, labels: Vec<Option<u32>>) -> Self {
        Self { input_ids, labels, ..Self::default() }
    }

    /// With these token types.
    pub fn with_token_types(self, token_types: Vec<u32>) -> Self {
        Self { token_types, ..self }
    }

    /// With this class, or none.
    pub fn with_class(self, class: Option<u32>) -> Self {
        Self { class, ..self }
    }

    /// With this value, or none.
    pub fn with_value(self, value: Option<f32>) -> Self {
        Self { value, ..self }
    }

    /// What a decoder-only model is to predict at each position.
    pub(crate) fn next_tokens(&self) -> impl Iterator<Item = Option<u32>> {
        self.labels[1..].iter().copied().chain([None])
    }

    /// What an encoder-decoder's decoder reads.
    pub(crate) fn shifted_labels(&self, start_id: u32, pad_id: u32) -> Vec<u32> {
        let labels = self.labels.iter().map(|label| label.unwrap_or(pad_id));
        [start_id].into_iter().chain(labels).take(self.labels.len()).collect()
    }
}
