//! A decoder-only transformer.

use candle_core::{Result, Tensor};
use candle_zero_layers::{
    Activations, Carried, Embedding, Head, Labels, Lookup, Norm, OwnInputs, Pass, Prediction, Site, Stack, State,
    TokenSplit, Tokens, Workload,
};

use super::{Decoder, Network};
use crate::Batch;

pub(crate) struct DecoderOnly {
    pub embedding: Embedding,
    /// If they are learned: a row for each, which is added to the embedding, and the dropout of that sum.
    pub positions: Option<(Embedding, f32)>,
    pub own_inputs: Option<OwnInputs>,
    /// The length past which its rope turns every token by other angles.
    pub rope_context: Option<usize>,
    pub layers: Stack,
    pub norm: Norm,
    pub head: Head,
    pub split: TokenSplit,
}

impl DecoderOnly {
    fn hidden(&self, mut pass: Pass) -> Result<Tensor> {
        let tokens = &pass.tokens;
        let mut x = self.embedding.apply(tokens.ids(), None, None)?;
        if let Some((positions, dropout)) = &self.positions {
            // Only a rank whose answer is complete goes past the table, while it runs on for the others.
            let last = positions.table().dims()[0] as u32 - 1;
            let rows: Vec<u32> = tokens.positions().into_iter().map(|position| position.min(last)).collect();
            let dropout = tokens.dropout_keys().at(Site::First, *dropout)?;
            x = positions.apply(&Lookup::new(&rows, tokens.device())?, Some(&x), dropout)?;
        }
        if let Some(own) = &self.own_inputs {
            pass.own_inputs = own.apply(&x, tokens)?;
        }
        self.norm.apply(&self.layers.apply(x, &pass)?, None)
    }
}

impl Network for DecoderOnly {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        let tokens = Tokens::new(&batch.inputs(), &self.split)?.with_dropout(batch.dropout_keys.as_deref(), 0);
        let tokens = tokens.among_samples_up_to(batch.longest).counted_in(batch.load.clone());
        let labels = Labels::of_samples(batch.samples.iter().map(|sample| sample.next_tokens()), tokens.own());
        Ok(vec![self.head.predict(self.hidden(Pass::new(&tokens))?, labels, &self.split)?])
    }

    fn activations(&self, workload: Workload) -> Option<Activations> {
        let (size, mut all) = (workload.size(workload.input_tokens, self.head.width()), Activations::default());
        self.layers.add_cost(&size, &mut all);
        all.kept += self.own_inputs.as_ref().map_or(0, |own| own.cost(&size));
        all.head = self.head.cost(&size);
        Some(all)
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
