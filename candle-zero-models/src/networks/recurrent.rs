//! A recurrent model, which runs a long batch in segments.
//!
//! A segment is the next few tokens of every sample. All that it needs of those before is a state for each layer and
//! sample. So the segments first run forward for their states alone; then each, from the last to the first, runs forward
//! and backward through all layers, and leaves the gradient of its first state for the next. The gradients are exact,
//! and only one segment's activations exist at a time.

use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_zero::Group;
use candle_zero_layers::{
    Activations, Carried, DropoutKeys, Embedding, Head, Labels, Norm, Pass, Prediction, Stack, State, TokenSplit,
    Tokens, Workload,
};

use super::{Decoder, Network, Segments};
use crate::{Batch, Sample};

/// The most tokens of a segment. A GPU needs many to be busy, and each segment gathers the weights again.
fn segment_tokens(on_gpu: bool, tile: Option<usize>) -> usize {
    tile.unwrap_or(if on_gpu { 1 << 14 } else { 1 << 10 })
}

pub(crate) struct Recurrent {
    pub embedding: Embedding,
    pub first_norm: Norm,
    pub layers: Stack,
    pub last_norm: Norm,
    pub head: Head,
    /// The engine's `tile_tokens`, which sets the size of a segment.
    pub tile: Option<usize>,
    pub split: TokenSplit,
}

impl Recurrent {
    fn hidden(&self, tokens: &Tokens, carried: Carried) -> Result<Tensor> {
        let x = self.first_norm.apply(&self.embedding.apply(tokens.ids(), None, None)?, None)?;
        self.last_norm.apply(&self.layers.apply(x, &Pass { carried: Some(carried), ..Pass::new(tokens) })?, None)
    }

    fn in_segments<'a>(&'a self, batch: &'a Batch, bounds: Vec<usize>) -> Segmented<'a> {
        Segmented { model: self, batch, bounds, states: vec![State::default()], gradient: State::default() }
    }
}

impl Network for Recurrent {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        Ok(vec![self.in_segments(batch, vec![0, usize::MAX]).predict(0)?])
    }

    fn activations(&self, workload: Workload) -> Option<Activations> {
        let tokens = workload.input_tokens.clamp(1, segment_tokens(workload.on_gpu, workload.zero.tile_tokens) as u64);
        let (size, mut all) = (workload.size(tokens, self.head.width()), Activations::default());
        self.layers.add_cost(&size, &mut all);
        let (sum, extra_passes) = (self.layers.total_cost(&size), workload.input_tokens.saturating_sub(1) / tokens);
        // Each segment leaves a state.
        all.kept +=
            workload.bytes(self.first_norm.saved(size.hidden())) + (extra_passes + 2) * workload.rows * sum.state_bytes;
        all.redone_operations =
            all.redone_operations * (extra_passes + 1) as f64 + extra_passes as f64 * sum.operations;
        let segments = workload.input_tokens as f64 / tokens as f64;
        all.forward.products = (all.forward.products + self.head.operations(&size)) * segments;
        all.forward.saved_bytes *= segments;
        (all.head, all.extra_passes) = (self.head.cost(&size), extra_passes);
        (workload.zero.sequence_parallel == 1).then_some(all)
    }

    fn segments<'a>(&'a self, batch: &'a Batch, group: &Group) -> Result<Option<Box<dyn Segments + 'a>>> {
        let (most, mut bounds, mut end) = (segment_tokens(!group.device().is_cpu(), self.tile), vec![0], 0);
        while let unfinished @ 1.. = batch.samples.iter().filter(|sample| sample.input_ids.len() > end).count() {
            end = end.saturating_add((most / unfinished).max(1));
            bounds.push(end);
        }
        // A batch that fits is never cut, however uneven its samples are.
        if batch.samples.iter().map(|sample| sample.input_ids.len()).sum::<usize>() <= most {
            bounds = vec![0, end];
        }
        // All ranks run the layers equally often: those with fewer segments get some without tokens.
        bounds.resize(group.max(bounds.len() as f64)? as usize, end);
        Ok(Some(Box::new(self.in_segments(batch, bounds))))
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(Continuation { model: self, state: State::default() }))
    }
}

struct Segmented<'a> {
    model: &'a Recurrent,
    batch: &'a Batch,
    /// The position at which each segment starts, and then the end.
    bounds: Vec<usize>,
    /// Before each segment that has been reached.
    states: Vec<State>,
    gradient: State,
}

impl Segments for Segmented<'_> {
    fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    fn predict(&mut self, index: usize) -> Result<Prediction> {
        let (Batch { samples, dropout_keys, .. }, Self { model, bounds, .. }) = (self.batch, &*self);
        let positions = |sample: &Sample| {
            let within = |bound: usize| bound.min(sample.input_ids.len());
            within(bounds[index])..within(bounds[index + 1])
        };
        let mut spans: Vec<Range<usize>> = samples.iter().map(positions).collect();
        let is_stand_in = spans.iter().all(Range::is_empty);
        if is_stand_in {
            spans[0] = 0..1;
        }
        let places = || spans.iter().enumerate().flat_map(|(sample, span)| span.clone().map(move |at| (sample, at)));
        let next_token = |(sample, at): (usize, usize)| samples[sample].labels.get(at + 1)?.filter(|_| !is_stand_in);
        let rows: Vec<&[u32]> =
            samples.iter().zip(&spans).map(|(sample, span)| &sample.input_ids[span.clone()]).collect();
        let tokens = Tokens::new(&rows, &model.split)?;
        let keys = DropoutKeys::of_places(dropout_keys.as_deref(), places(), tokens.device());
        let labels = Labels::new(places().map(|place| (place, next_token(place))), tokens.own());
        let (before, after) = (self.states[index].clone(), State::default());
        let carried = Carried { before, after: after.clone(), gradient: self.gradient.clone() };
        let prediction =
            model.head.predict(model.hidden(&tokens.with_dropout_keys(keys), carried)?, labels, &model.split);
        self.states.truncate(index + 1);
        self.states.push(after);
        prediction
    }
}

struct Continuation<'a> {
    model: &'a Recurrent,
    state: State,
}

impl Decoder for Continuation<'_> {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let tokens = Tokens::new(&[tokens], &self.model.split)?;
        self.model.head.last_logits(&self.model.hidden(&tokens, Carried::in_place(&self.state))?)
    }
}
