//! How a model's layers are run on a batch. Each kind of network serves several families.

mod decoder;
mod encoder;
mod encoder_decoder;
mod recurrent;

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero::{Group, ZeroConfig};
use candle_zero_layers::{Activations, Prediction, Workload};

pub(crate) use self::decoder::{DecoderOnly, Output};
pub(crate) use self::encoder::{Encoder, Positions, Predictor};
pub(crate) use self::encoder_decoder::{EncoderDecoder, Half};
pub(crate) use self::recurrent::Recurrent;
use crate::Batch;

/// How a model's tokens choose among experts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// Of the model, with those that have no experts.
    pub layers: usize,
    /// Of one layer.
    pub experts: usize,
    /// Those that a token gets.
    pub chosen: usize,
    /// Of the loss that balances their load, if that is added.
    pub balancing_weight: Option<f64>,
}

/// A family's checked configuration.
pub(crate) trait Architecture: Send + Sync {
    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>>;

    /// Fails if the family cannot run with these settings.
    fn check(&self, _config: &ZeroConfig) -> Result<()> {
        Ok(())
    }

    /// The rows of a learned table of positions.
    fn max_length(&self) -> Option<usize> {
        None
    }

    fn token_types(&self) -> usize {
        1
    }

    fn routing(&self) -> Option<Routing> {
        None
    }

    /// Whether ranks can each run a part of a sample's tokens.
    fn shares_tokens(&self) -> bool {
        true
    }

    /// Whether a sample's result depends on the length of the step's longest.
    fn reads_longest(&self) -> bool {
        false
    }
}

impl<F: Fn(VarBuilder<'static>) -> Result<Box<dyn Network>> + Send + Sync> Architecture for F {
    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        self(vb)
    }
}

/// A built model.
pub(crate) trait Network: Send + Sync {
    /// As an [`Objective`](crate::Objective) takes them. No sample is empty.
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>>;

    /// `[samples, width]`: the mean of each sample's hidden states, or its first.
    fn embed(&self, _batch: &Batch, _by_mean: bool) -> Result<Tensor> {
        bail!("only an encoder gives embeddings")
    }

    fn takes_noise(&self) -> bool {
        false
    }

    /// `None` if candle's autograd decides what is kept.
    fn activations(&self, _workload: Workload) -> Option<Activations> {
        None
    }

    /// `None` unless the model is recurrent. All ranks call it, and get equally many.
    fn segments<'a>(&'a self, _batch: &'a Batch, _group: &Group) -> Result<Option<Box<dyn Segments + 'a>>> {
        Ok(None)
    }

    /// Itself, if it can write many answers at once.
    fn batched(&self) -> Option<&DecoderOnly> {
        None
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        bail!("this model does not write text")
    }
}

/// A batch in at least one segment.
pub(crate) trait Segments {
    fn count(&self) -> usize;

    /// Runs a segment, once the one before it has run. Its backward needs that of the segment after it to have run.
    fn predict(&mut self, index: usize) -> Result<Prediction>;
}

/// The state of one answer that is being generated.
pub(crate) trait Decoder {
    /// The logits of the next token, of shape `[vocabulary]`. The first call gets the prompt, and each later one the
    /// token that was chosen.
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor>;
}
