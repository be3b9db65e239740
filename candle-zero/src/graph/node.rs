//! Runs a block on gathered weights, and makes it one node of candle's graph.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use candle_zero_kernels::profile::{self, Kind, Span};

use super::{Param, Runtime, chain};
use crate::error;
use crate::shards::Hold;

/// What the engine wants from one run of a block's forward.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Needs {
    /// False when the forward runs again only for its backward: it may then stop early and return no outputs.
    pub outputs: bool,
    /// Whether the backward of this run may follow. If not, what it saves is dropped.
    pub backward: bool,
    /// Which inputs need a gradient.
    pub input_grads: Vec<bool>,
    /// What [`Block::attention_of`] gave after the first run, if this is the second and it was asked.
    pub kept: Vec<Tensor>,
}

/// A computation on sharded weights that brings its own backward. Run it with [`apply`].
pub trait Block: Send + Sync + 'static {
    /// What the forward keeps for the backward. Never weights: they are released in between.
    type Saved: Send;

    /// Every parameter that the block reads; at least one.
    fn params(&self) -> Vec<&Param>;

    /// Whether recompute applies. It saves nothing for a block that keeps only its inputs.
    fn recomputes(&self) -> bool {
        true
    }

    /// Under [`keep_attention`](crate::ZeroConfig::keep_attention): the tensors that spare a second run its attention.
    fn attention_of(&self, _saved: Self::Saved) -> Vec<Tensor> {
        Vec::new()
    }

    /// The outputs, each with storage of its own that nothing else holds, since the engine takes it over.
    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, Self::Saved)>;

    /// Writes the parameters' gradients, and returns one item for each input. `None` is a gradient of zero.
    fn backward(&self, saved: Self::Saved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>>;
}

/// Gathers the block's weights and runs it. In the backward, the engine gathers them again, recomputes if it is set
/// to, runs the block's backward and starts to reduce the gradients.
pub fn apply<B: Block>(block: B, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let trains = block.params().iter().any(|param| param.is_trainable());
    apply_if(block, inputs, trains)
}

/// [`apply`] for a small block that is never recomputed, and has one output. `forward` gives that, with the backward.
pub fn apply_fn<'a, B>(
    params: impl IntoIterator<Item = &'a Param>,
    inputs: &[&Tensor],
    forward: impl FnOnce(&[Tensor], &Needs) -> Result<(Tensor, B)>,
) -> Result<Tensor>
where
    B: FnOnce(Tensor) -> Result<Vec<Option<Tensor>>> + Send + 'static,
{
    let params: Vec<&Param> = params.into_iter().collect();
    let site = Site::of(&params)?;
    let (needs, joins_graph) = site.needs(inputs, params.iter().any(|param| param.is_trainable()));
    let (output, backward) = site.run(inputs, |inputs| forward(inputs, &needs))?;
    if !joins_graph {
        return Ok(output);
    }
    let backward = |mut grads: Grads| grads.pop().flatten().map_or(Ok(Vec::new()), backward);
    Ok(site.attach(inputs, &needs, vec![output], backward)?.swap_remove(0))
}

/// `trains` says whether the backward has work even if no input needs a gradient.
pub(crate) fn apply_if<B: Block>(block: B, inputs: &[&Tensor], trains: bool) -> Result<Vec<Tensor>> {
    let site = Site::of(&block.params())?;
    let (runtime, (mut needs, joins_graph)) = (site.runtime.clone(), site.needs(inputs, trains));
    site.wait_for_turn()?;
    let recomputes = block.recomputes() && runtime.recompute.wants_more(runtime.turns.micro_batches());
    needs.backward &= !recomputes;
    let (outputs, saved) = site.run(inputs, |inputs| block.forward(inputs, &needs))?;
    if !joins_graph {
        return Ok(outputs);
    }
    let saved = match (recomputes, runtime.config.keep_attention) {
        (false, _) => Ok(saved),
        (true, true) => Err(runtime.recompute.keep(inputs, block.attention_of(saved))?),
        (true, false) => Err(runtime.recompute.keep(inputs, Vec::new())?),
    };
    let again = Needs { outputs: false, backward: true, ..needs.clone() };
    site.attach(inputs, &needs, outputs, move |output_grads| {
        let saved = saved.or_else(|kept| {
            let (inputs, kept) = kept.take()?;
            block.forward(&inputs, &Needs { kept, ..again }).map(|(_, saved)| saved)
        })?;
        block.backward(saved, output_grads)
    })
}

type Grads = Vec<Option<Tensor>>;

/// The units that a block's parameters lie in.
struct Site {
    runtime: Arc<Runtime>,
    units: Vec<usize>,
}

impl Site {
    fn of(params: &[&Param]) -> Result<Self> {
        let Some(first) = params.first() else { bail!("a block needs at least one parameter") };
        if params.iter().any(|param| !Arc::ptr_eq(&param.runtime, &first.runtime)) {
            bail!("a block's parameters must belong to one engine");
        }
        let all = first.runtime.shards()?;
        // A block enters tiles by itself, one at a time.
        let whole = params.iter().filter(|param| !param.is_tiled());
        let mut units: Vec<usize> = whole.map(|param| all.unit_of(param.ids.start)).collect();
        units.sort_unstable();
        units.dedup();
        Ok(Self { runtime: first.runtime.clone(), units })
    }

    fn wait_for_turn(&self) -> Result<()> {
        self.units.last().map_or(Ok(()), |&unit| self.runtime.wait_for_turn(unit))
    }

    /// The block may run while the result lives.
    fn enter(&self) -> Result<(Vec<Hold>, Span)> {
        self.wait_for_turn()?;
        let mut shards = self.runtime.shards()?;
        let span = profile::span(Kind::Unit, self.units.last().map_or("", |&unit| shards.name(unit)));
        Ok((self.units.iter().map(|&unit| shards.enter(unit)).collect::<Result<_>>()?, span))
    }

    /// For a first run, and whether that becomes a node of the graph.
    fn needs(&self, inputs: &[&Tensor], trains: bool) -> (Needs, bool) {
        let input_grads: Vec<bool> = inputs.iter().map(|input| input.track_op() && input.dtype().is_float()).collect();
        let joins_graph = self.runtime.is_tracking() && (trains || input_grads.contains(&true));
        if joins_graph {
            self.runtime.masks.take_thread();
        }
        (Needs { outputs: true, backward: joins_graph, input_grads, kept: Vec::new() }, joins_graph)
    }

    fn run<T>(&self, inputs: &[&Tensor], forward: impl FnOnce(&[Tensor]) -> Result<T>) -> Result<T> {
        let _running = self.enter()?;
        forward(&inputs.iter().map(|input| input.detach()).collect::<Vec<_>>()).map_err(error::explain)
    }

    fn attach(
        self,
        inputs: &[&Tensor],
        needs: &Needs,
        outputs: Vec<Tensor>,
        backward: impl FnOnce(Grads) -> Result<Grads> + Send + 'static,
    ) -> Result<Vec<Tensor>> {
        let tracked: Vec<_> = inputs.iter().copied().enumerate().filter(|(at, _)| needs.input_grads[*at]).collect();
        let runtime = self.runtime.clone();
        let awaited = self.units.iter().map(|&unit| Ok(runtime.shards()?.await_gradients(unit)));
        let awaited = awaited.collect::<Result<Vec<Hold>>>()?;
        let backward = move |output_grads| {
            let running = self.enter()?;
            let input_grads = backward(output_grads)?;
            drop((running, awaited));
            self.units.iter().try_for_each(|&unit| self.runtime.shards()?.after_block_of(unit))?;
            Ok(input_grads)
        };
        chain::attach(&runtime, &tracked, outputs, Box::new(backward))
    }
}
