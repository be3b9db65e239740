//! What a user chooses for a model, beside its configuration.

/// Whose code computes the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Implementation {
    /// Blocks with fused kernels and a hand-written backward, which do no work on padding.
    Tuned,
    /// candle-transformers' own model, with candle's backward.
    Stock,
}

impl Implementation {
    /// `tuned` or `stock`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tuned => "tuned",
            Self::Stock => "stock",
        }
    }
}

/// Choices that `config.json` does not make.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelOptions {
    /// By default tuned where the family has tuned blocks, else stock.
    pub implementation: Option<Implementation>,
    /// Replaces every dropout rate of the configuration.
    pub dropout: Option<f32>,
    /// Adds the configuration's loss for balancing the experts' load to that of each step.
    pub router_aux_loss: bool,
}
