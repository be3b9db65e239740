//! A decoder-only transformer.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_layers::{
    Activations, Carried, Embedding, Head, Labels, Lookup, Norm, OwnInputs, Pass, Prediction, Site, Stack, State,
    TokenSplit, Tokens, Workload,
};

use super::{Decoder, Network};
use crate::{Batch, Sample};

pub(crate) struct DecoderOnly {
    pub embedding: Embedding,
    /// If they are learned: a row for each, which is added to the embedding, and the dropout of that sum.
    pub positions: Option<(Embedding, f32)>,
    pub own_inputs: Option<OwnInputs>,
    /// The length past which its rope turns every token by other angles.
    pub rope_context: Option<usize>,
    /// Whether some of its mixers are.
    pub is_recurrent: bool,
    pub layers: Stack,
    pub norm: Norm,
    pub head: Head,
    pub output: Output,
    pub split: TokenSplit,
}

/// What a decoder's head gives.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    NextTokens,
    /// One number for a sample. As in transformers, it is that of the last token other than this one.
    Score {
        padding_id: Option<u32>,
    },
}

impl Output {
    /// The head of a [`Score`](Self::Score), which a language model's weights lack.
    pub fn load_scorer(vb: &VarBuilder, width: usize, stdev: f64) -> Result<Head> {
        let weight = Param::load(
            &candle_zero::may_be_new(vb.pp("score")),
            (1, width),
            "weight",
            Init::Randn { mean: 0.0, stdev },
        );
        Ok(Head::new(weight?))
    }

    fn labels(self, sample: &Sample) -> Vec<Option<u32>> {
        let Self::Score { padding_id } = self else { return sample.next_tokens().collect() };
        let last = sample.input_ids.iter().rposition(|&id| Some(id) != padding_id).unwrap_or(0);
        (0..sample.input_ids.len()).map(|position| (position == last).then_some(0)).collect()
    }
}

impl DecoderOnly {
    pub fn hidden(&self, mut pass: Pass) -> Result<Tensor> {
        let tokens = &pass.tokens;
        let mut x = self.embedding.of_tokens(tokens, None)?;
        if let Some((positions, dropout)) = &self.positions {
            // Only a rank whose answer is complete goes past the table, while it runs on for the others.
            let last = positions.table().dims()[0] as u32 - 1;
            let rows = || {
                Lookup::new(&Vec::from_iter(tokens.positions().into_iter().map(|own| own.min(last))), tokens.device())
            };
            let dropout = tokens.dropout_keys().at(Site::First, *dropout)?;
            x = positions.apply(&tokens.step_positions().cloned().map_or_else(rows, Ok)?, Some(&x), dropout)?;
        }
        if let Some(own) = &self.own_inputs {
            pass.own_inputs = own.apply(&x, tokens)?;
        }
        self.norm.apply(&self.layers.apply(x, &pass)?, None)
    }
}

impl Network for DecoderOnly {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        let (inputs, labels) =
            (batch.inputs(), Vec::from_iter(batch.samples.iter().map(|own| self.output.labels(own))));
        // A row that has a label stays its sample's own, and so does the last.
        let shared = |index: usize| {
            let before = index
                .checked_sub(1)
                .filter(|_| !index.is_multiple_of(batch.sharers) && !self.is_recurrent)
                .map_or(&[][..], |at| inputs[at]);
            let rows = inputs[index][..inputs[index].len() - 1].iter().zip(before).zip(&labels[index]);
            rows.take_while(|((own, other), label)| own == other && label.is_none()).count()
        };
        let shared = Vec::from_iter((0..inputs.len()).map(shared));
        let tokens = Tokens::sharing(&inputs, &shared, &self.split)?.with_dropout(batch.dropout_keys.as_deref(), 0);
        let tokens = tokens.among_samples_up_to(batch.longest).counted_in(batch.load.clone());
        let tokens = tokens.with_noise(batch.regularization.noise_alpha);
        let placed = labels.into_iter().zip(shared).enumerate().flat_map(|(sample, (own, shared))| {
            own.into_iter().enumerate().skip(shared).map(move |(position, label)| ((sample, position), label))
        });
        let labels = Labels::new(placed, tokens.own());
        Ok(vec![self.head.predict(self.hidden(Pass::new(&tokens))?, labels, &self.split)?])
    }

    fn takes_noise(&self) -> bool {
        true
    }

    fn activations(&self, workload: Workload) -> Option<Activations> {
        let (size, mut all) = (workload.size(workload.input_tokens, self.head.width()), Activations::default());
        self.layers.add_cost(&size, &mut all);
        all.kept += self.own_inputs.as_ref().map_or(0, |own| own.cost(&size));
        all.head = self.head.cost(&size);
        all.forward.products += self.head.operations(&size);
        Some(all)
    }

    fn batched(&self) -> Option<&Self> {
        (!self.is_recurrent && self.rope_context.is_none()).then_some(self)
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(Continuation { model: self, read: Vec::new(), cache: State::default() }))
    }
}

struct Continuation<'a> {
    model: &'a DecoderOnly,
    read: Vec<u32>,
    cache: State,
}

impl Decoder for Continuation<'_> {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let mut past = self.read.len();
        self.read.extend(tokens);
        // The cached keys have the angles of a short text.
        if self.model.rope_context.is_some_and(|context| (past..self.read.len()).contains(&context)) {
            (past, self.cache) = (0, State::default());
        }
        let new = Tokens::new(&[&self.read[past..]], &self.model.split.unshared())?.after(past);
        let pass = Pass { carried: Some(Carried::in_place(&self.cache)), ..Pass::new(&new) };
        self.model.head.last_logits(&self.model.hidden(pass)?)
    }
}
