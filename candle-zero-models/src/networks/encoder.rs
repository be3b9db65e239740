//! An encoder, with a head for each token, one for each sample, both, or as an embedding model none.

use candle_core::{Result, Tensor, bail};
use candle_zero_layers::{
    Activations, DropoutKeys, Embedding, Head, Labels, Norm, Pass, Pooling, Prediction, Site, Stack, TokenSplit,
    Tokens, Transform, Workload,
};

use super::Network;
use crate::{Batch, Sample};

pub(crate) struct Encoder {
    pub words: Embedding,
    pub token_types: Option<Embedding>,
    pub positions: Option<Positions>,
    /// Of the sum of the three, with the dropout that follows it.
    pub first_norm: (Norm, f32),
    pub layers: Stack,
    pub last_norm: Norm,
    pub of_tokens: Option<Predictor>,
    pub of_samples: Option<Predictor>,
    /// Whether the former is for masked words, which few tokens are.
    pub masks_words: bool,
    pub split: TokenSplit,
}

/// Learned positions.
pub(crate) struct Positions {
    pub table: Embedding,
    /// In RoBERTa: the padding token, which is also its own position. The other tokens count on from it.
    pub padding: Option<u32>,
}

/// Only the tokens that have a label go through it.
pub(crate) struct Predictor {
    pub transform: Transform,
    pub head: Head,
    /// Whether it reads the mean of a sample's tokens, and not its first.
    pub pools_by_mean: bool,
}

impl Positions {
    fn of<'a>(&self, sample: &'a Sample) -> impl Iterator<Item = u32> + use<'a> {
        let padding = self.padding;
        sample.input_ids.iter().scan(padding.map_or(0, |padding| padding + 1), move |next, &token| {
            Some(if Some(token) == padding { token } else { std::mem::replace(next, *next + 1) })
        })
    }
}

impl Encoder {
    fn hidden(&self, batch: &Batch) -> Result<(Tensor, Tokens)> {
        let tokens = Tokens::new(&batch.inputs(), &self.split)?.with_dropout(batch.dropout_keys.as_deref(), 0);
        let (samples, tokens) = (&batch.samples, tokens.with_noise(batch.regularization.noise_alpha));
        let mut x = self.words.of_tokens(&tokens, None)?;
        if let Some(table) = &self.token_types {
            let types = samples.iter().flat_map(|sample| {
                (0..sample.input_ids.len()).map(|position| sample.token_types.get(position).copied().unwrap_or(0))
            });
            x = table.apply(&tokens.lookup(types)?, Some(&x), None)?;
        }
        if let Some(positions) = &self.positions {
            x = positions.table.apply(
                &tokens.lookup(samples.iter().flat_map(|sample| positions.of(sample)))?,
                Some(&x),
                None,
            )?;
        }
        let (norm, dropout) = &self.first_norm;
        let x = norm.apply(&x, tokens.dropout_keys().at(Site::First, *dropout)?)?;
        Ok((self.last_norm.apply(&self.layers.apply(x, &Pass::new(&tokens))?, None)?, tokens))
    }
}

impl Network for Encoder {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        let (samples, keys) = (&batch.samples, batch.dropout_keys.as_deref());
        if self.of_tokens.is_none() && self.of_samples.is_none() {
            bail!("an embedding model has no head to predict with: use `Model::embed`");
        }
        let (hidden, tokens) = self.hidden(batch)?;
        let predict = |Predictor { transform, head, pools_by_mean }: &Predictor,
                       label: fn(&Sample, usize) -> Option<u32>| {
            let labels = samples.iter().map(|sample| (0..sample.input_ids.len()).map(move |at| label(sample, at)));
            let (rows, labels) = Labels::of_samples(labels, tokens.own()).picked();
            if *pools_by_mean && tokens.own().len() < tokens.lengths().iter().sum() {
                bail!("a sample's mean needs all of its tokens on one rank: leave sequence parallelism out");
            }
            let pooling = if *pools_by_mean { Pooling::Means(tokens.lengths()) } else { Pooling::Rows(&rows) };
            let keys = DropoutKeys::of_places(keys, labels.places(), tokens.device());
            head.predict(transform.apply(&hidden, pooling, keys, head)?, labels, &self.split)
        };
        // A sample that has a value has the head's only output for its label.
        let of_sample = |sample: &Sample, at| sample.class.or(sample.value.map(|_| 0)).filter(|_| at == 0);
        let of_tokens = self.of_tokens.iter().map(|of| predict(of, |sample, at| sample.labels[at]));
        of_tokens.chain(self.of_samples.iter().map(|of| predict(of, of_sample))).collect()
    }

    fn embed(&self, batch: &Batch, by_mean: bool) -> Result<Tensor> {
        let (hidden, tokens) = self.hidden(batch)?;
        let firsts = tokens.lengths().iter().scan(0, |next, &len| Some(std::mem::replace(next, *next + len as u32)));
        let firsts: Vec<u32> = firsts.collect();
        if by_mean { Pooling::Means(tokens.lengths()) } else { Pooling::Rows(&firsts) }.apply(&hidden)
    }

    fn takes_noise(&self) -> bool {
        true
    }

    fn activations(&self, workload: Workload) -> Option<Activations> {
        let width = self.words.table().dims()[1];
        let (mut size, mut all) = (workload.size(workload.input_tokens, width), Activations::default());
        self.layers.add_cost(&size, &mut all);
        all.kept += workload.bytes(self.first_norm.0.saved(size.hidden()));
        let Some(Predictor { transform, head, .. }) = self.of_tokens.as_ref().or(self.of_samples.as_ref()) else {
            return Some(all);
        };
        // The custom is to mask 15% of the words.
        let labelled = if self.masks_words { size.tokens.div_ceil(5) } else { size.tokens };
        size.tokens = if self.of_tokens.is_some() { labelled } else { workload.rows };
        all.kept += transform.cost(&size);
        all.head = head.cost(&size);
        all.forward.products += head.operations(&size);
        Some(all)
    }
}
