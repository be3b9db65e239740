//! An encoder, with a head for masked words, one for a sample's class, or both.

use candle_core::{Result, Tensor};
use candle_zero_layers::{
    Activations, DropoutKeys, Embedding, Head, Labels, Norm, Pass, Prediction, Site, Stack, TokenSplit, Tokens,
    Transform, Workload,
};

use super::Network;
use crate::{Batch, Sample};

pub(crate) struct Encoder {
    pub words: Embedding,
    pub token_types: Embedding,
    pub positions: Embedding,
    /// Of the sum of the three, with the dropout that follows it.
    pub first_norm: (Norm, f32),
    pub layers: Stack,
    pub last_norm: Norm,
    pub of_words: Option<Predictor>,
    pub of_classes: Option<Predictor>,
    pub split: TokenSplit,
}

/// Only the tokens that have a label go through it.
pub(crate) struct Predictor {
    pub transform: Transform,
    pub head: Head,
}

impl Encoder {
    fn hidden(&self, samples: &[Sample], tokens: &Tokens) -> Result<Tensor> {
        let positions = |sample: &Sample| 0..sample.input_ids.len() as u32;
        let types = samples.iter().flat_map(|sample| {
            positions(sample).map(|position| sample.token_types.get(position as usize).copied().unwrap_or(0))
        });
        let x = self.words.apply(tokens.ids(), None, None)?;
        let x = self.token_types.apply(&tokens.lookup(types)?, Some(&x), None)?;
        let x = self.positions.apply(&tokens.lookup(samples.iter().flat_map(positions))?, Some(&x), None)?;
        let (norm, dropout) = &self.first_norm;
        let x = norm.apply(&x, tokens.dropout_keys().at(Site::First, *dropout)?)?;
        self.last_norm.apply(&self.layers.apply(x, &Pass::new(tokens))?, None)
    }
}

impl Network for Encoder {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        let (samples, keys) = (&batch.samples, batch.dropout_keys.as_deref());
        let tokens = Tokens::new(&batch.inputs(), &self.split)?.with_dropout(keys, 0);
        let hidden = self.hidden(samples, &tokens)?;
        let predict = |Predictor { transform, head }: &Predictor, label: fn(&Sample, usize) -> Option<u32>| {
            let labels = samples.iter().map(|sample| (0..sample.input_ids.len()).map(move |at| label(sample, at)));
            let (rows, labels) = Labels::of_samples(labels, tokens.own()).picked();
            let keys = DropoutKeys::of_places(keys, labels.places(), tokens.device());
            head.predict(transform.apply(&hidden, &rows, keys)?, labels, &self.split)
        };
        let words = self.of_words.iter().map(|of| predict(of, |sample, at| sample.labels[at]));
        words
            .chain(self.of_classes.iter().map(|of| predict(of, |sample, at| sample.class.filter(|_| at == 0))))
            .collect()
    }

    fn activations(&self, workload: Workload) -> Option<Activations> {
        let Predictor { transform, head } = self.of_words.as_ref().or(self.of_classes.as_ref())?;
        let (mut size, mut all) = (workload.size(workload.input_tokens, head.width()), Activations::default());
        self.layers.add_cost(&size, &mut all);
        all.kept += workload.bytes(self.first_norm.0.saved(size.hidden()));
        // The custom is to mask 15% of the words.
        size.tokens = if self.of_words.is_some() { size.tokens.div_ceil(5) } else { workload.rows };
        all.kept += transform.cost(&size);
        all.head = head.cost(&size);
        Some(all)
    }
}
