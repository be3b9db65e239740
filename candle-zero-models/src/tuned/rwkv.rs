//! RWKV-4, which runs a long batch in segments.
//!
//! A segment is the next few tokens of every sample. All that it needs of those before is a state for each layer and
//! sample. So the segments first run forward for their states alone; then each, from the last to the first, runs forward
//! and backward through all layers, and leaves the gradient of its first state for the next. The gradients are exact,
//! and only one segment's activations exist at a time.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero::{Group, Param, ZeroConfig};
use candle_zero_kernels::Lookup;

use super::ends::{Embed, FinalNorm, Head, load_table};
use super::norm::Norm;
use super::rwkv_config::RwkvConfig;
use super::rwkv_layer::{Carry, Layer, LayerCall, Order};
use super::tokens::Noise;
use crate::network::{Architecture, Decoder, Network, Segments};
use crate::{Activations, Batch, Load, Loss, Sample};

/// The most tokens of a segment. A GPU needs many to be busy, and each segment gathers the weights again.
pub(super) fn segment_tokens(on_cpu: bool, tile: Option<usize>) -> usize {
    tile.unwrap_or(if on_cpu { 1 << 10 } else { 1 << 14 })
}

struct Rwkv {
    embedding: Param,
    first_norm: Norm,
    layers: Vec<Arc<Layer>>,
    last_norm: Norm,
    head: Head,
    segment_tokens: usize,
    device: Device,
}

impl Architecture for RwkvConfig {
    fn activations(&self, load: &Load) -> Option<Activations> {
        (load.zero.sequence_parallel == 1).then(|| super::activations::of_rwkv(self, load))
    }

    fn check(&self, config: &ZeroConfig) -> Result<()> {
        if config.sequence_parallel > 1 {
            bail!(
                "RWKV cannot partition its activations: each token needs the state that the one before it leaves, so \
                 the ranks would take turns. It runs long rows in segments instead, whose size --tile-tokens sets"
            );
        }
        if config.keep_attention {
            tracing::warn!(
                "--keep-attention only turns recompute on: RWKV has no attention whose output could be kept"
            );
        }
        Ok(())
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let body = super::body(&vb, "rwkv", "embeddings.weight");
        let table = |vb: VarBuilder, std| load_table(&vb, (self.vocab_size, self.width), std, self.tied);
        let norm = |name, eps| Norm::load_centred(&body.pp(name), self.width, eps);
        let layer = |index| self.layer(&body.pp("blocks").pp(index)).map(Arc::new);
        let embedding = table(body.pp("embeddings"), 1e-4)?;
        let head = || table(vb.pp("head"), 0.5 / (self.width as f64).sqrt());
        Ok(Box::new(Rwkv {
            first_norm: norm("blocks.0.pre_ln", self.eps)?,
            layers: (0..self.layers).map(layer).collect::<Result<_>>()?,
            // transformers does not give this one the configuration's epsilon.
            last_norm: norm("ln_out", 1e-5)?,
            head: Head::new(if self.tied { embedding.clone() } else { head()? }),
            embedding,
            segment_tokens: segment_tokens(vb.device().is_cpu(), candle_zero::tile_tokens()?),
            device: vb.device().clone(),
        }))
    }
}

/// One for each layer.
type Carries = Vec<Carry>;

impl Rwkv {
    fn carries(&self) -> Carries {
        self.layers.iter().map(|_| Carry::default()).collect()
    }

    /// The normed last hidden states of `rows`, and the state that they leave.
    fn hidden(
        &self,
        rows: &[&[u32]],
        noise: &Noise,
        before: &Carries,
        gradients: &Carries,
    ) -> Result<(Tensor, Carries)> {
        let lengths: Vec<usize> = rows.iter().map(|row| row.len()).collect();
        let (order, ids) = (Order::new(&lengths, &self.device)?, Lookup::new(&rows.concat(), &self.device)?);
        let mut x = super::run(Embed { table: self.embedding.clone(), ids, padding_id: None, dropout: None }, &[])?;
        x = super::run(FinalNorm { norm: self.first_norm.clone(), dropout: None }, &[&x])?;
        let after = self.carries();
        for (index, layer) in self.layers.iter().enumerate() {
            let [before, after, gradient] = [before, &after, gradients].map(|carries| carries[index].clone());
            let (layer, order, noise) = (layer.clone(), order.clone(), noise.of_layer(index));
            x = super::run(LayerCall { layer, order, noise, before, after, gradient }, &[&x])?;
        }
        Ok((super::run(FinalNorm { norm: self.last_norm.clone(), dropout: None }, &[&x])?, after))
    }

    fn cut<'a>(&'a self, batch: &'a Batch, bounds: Vec<usize>) -> Cut<'a> {
        Cut { model: self, batch, bounds, states: vec![self.carries()], gradients: self.carries() }
    }
}

impl Network for Rwkv {
    fn loss_sum(&self, batch: &Batch) -> Result<Tensor> {
        Ok(self.cut(batch, vec![0, usize::MAX]).loss(0)?.sum)
    }

    fn segments<'a>(&'a self, batch: &'a Batch, group: &Group) -> Result<Option<Box<dyn Segments + 'a>>> {
        let (mut bounds, mut end) = (vec![0], 0);
        while let unfinished @ 1.. = batch.samples.iter().filter(|sample| sample.input_ids.len() > end).count() {
            end = end.saturating_add((self.segment_tokens / unfinished).max(1));
            bounds.push(end);
        }
        // A batch that fits is never cut, however uneven its samples are.
        if batch.samples.iter().map(|sample| sample.input_ids.len()).sum::<usize>() <= self.segment_tokens {
            bounds = vec![0, end];
        }
        // All ranks run the layers equally often: those with fewer segments get some without tokens.
        bounds.resize(group.max(bounds.len() as f64)? as usize, end);
        Ok(Some(Box::new(self.cut(batch, bounds))))
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(Continuation { model: self, state: self.carries() }))
    }
}

/// A batch in segments.
struct Cut<'a> {
    model: &'a Rwkv,
    batch: &'a Batch,
    /// The position at which each segment starts, and then the end.
    bounds: Vec<usize>,
    /// Before each segment that has been reached.
    states: Vec<Carries>,
    gradients: Carries,
}

impl Cut<'_> {
    /// A segment's hidden states, with the token that each is to predict.
    fn forward(&mut self, index: usize) -> Result<(Tensor, Vec<Option<u32>>)> {
        let (Batch { samples, dropout_keys, .. }, bounds) = (self.batch, &self.bounds);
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
        let noise = Noise::of_places(dropout_keys.as_deref(), places(), &self.model.device)?;
        let (hidden, after) = self.model.hidden(&rows, &noise, &self.states[index], &self.gradients)?;
        self.states.truncate(index + 1);
        self.states.push(after);
        Ok((hidden, places().map(next_token).collect()))
    }
}

impl Segments for Cut<'_> {
    fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    fn advance(&mut self, index: usize) -> Result<()> {
        self.forward(index).map(drop)
    }

    fn loss(&mut self, index: usize) -> Result<Loss> {
        let (hidden, labels) = self.forward(index)?;
        let sum = self.model.head.loss_of_rows(&hidden, &labels, None)?;
        Ok(Loss { sum, targets: labels.iter().flatten().count() })
    }
}

struct Continuation<'a> {
    model: &'a Rwkv,
    state: Carries,
}

impl Decoder for Continuation<'_> {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let hidden;
        (hidden, self.state) = self.model.hidden(&[tokens], &Noise::default(), &self.state, &self.model.carries())?;
        self.model.head.last_logits(&hidden)
    }
}
