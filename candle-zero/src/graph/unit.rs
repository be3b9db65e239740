//! Makes any block of ordinary candle code a unit.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use candle_core::{Module, Result, Tensor, Var, bail};
use candle_nn::VarBuilder;

use super::audit::Excerpt;
use super::dropout::Bookmark;
use super::{Block, Needs, Param, Runtime, loading, nested, node};
use crate::error::EngineError;

/// A block whose weights are gathered only while it runs, and which is recomputed if the engine is set to.
///
/// The block is ordinary candle code, and gets its backward from candle. Built from any `VarBuilder` but an
/// engine's, a `Unit` just runs its block.
///
/// It dereferences to the block, for methods that keep state such as a KV cache. Called that way, the block is not
/// recomputed, and only its layers from candle-zero-nn gather their weights: using any other weight is an error.
#[derive(Debug)]
pub struct Unit<B> {
    block: Arc<B>,
    params: Arc<[Param]>,
    /// A layer is too small to be worth recomputing, and reads no tensors but its own.
    is_layer: bool,
}

impl<B> Clone for Unit<B> {
    fn clone(&self) -> Self {
        Self { block: self.block.clone(), params: self.params.clone(), is_layer: self.is_layer }
    }
}

impl<B> Deref for Unit<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.block
    }
}

impl<B: Clone> DerefMut for Unit<B> {
    fn deref_mut(&mut self) -> &mut B {
        Arc::make_mut(&mut self.block)
    }
}

impl<B: Send + Sync + 'static> Unit<B> {
    /// Builds the block. The tensors that `build` asks for form a unit, named after the prefix of `vb`.
    pub fn new<'a>(vb: VarBuilder<'a>, build: impl FnOnce(VarBuilder<'a>) -> Result<B>) -> Result<Self> {
        let Some(runtime) = loading::current() else {
            return Ok(Self { block: Arc::new(build(vb)?), params: Arc::new([]), is_layer: false });
        };
        runtime.registry.lock().open_units.push((vb.prefix(), Vec::new()));
        let block = build(vb);
        let mut registry = runtime.registry.lock();
        let ids = registry.open_units.pop().map(|(_, ids)| ids).unwrap_or_default();
        let params = ids.into_iter().map(|id| Param::new(&runtime, id, &registry.params[id])).collect();
        Ok(Self { block: Arc::new(block?), params, is_layer: false })
    }

    /// A layer of ordinary code that gathers its [claimed](Param::claim_all) tensors when it runs. They stay in the
    /// unit that they are in, and the layer is not recomputed on its own.
    #[doc(hidden)]
    pub fn layer(layer: B, params: Vec<Param>) -> Self {
        Self { block: Arc::new(layer), params: params.into(), is_layer: true }
    }

    /// The block, for an accessor that hands out its tensors: see [`Param::expose`]. If the gather fails, they stay
    /// released, and their first use is the error.
    #[doc(hidden)]
    pub fn exposed(&self) -> &B {
        self.params.iter().try_for_each(Param::expose).ok();
        &self.block
    }

    /// Runs `forward` on the block, with any number of inputs and outputs.
    ///
    /// Every tensor that needs a gradient must come in through `inputs`; constants such as masks may be captured.
    /// With recompute, `forward` runs twice and must give the same result both times, which the first step checks.
    pub fn run(
        &self,
        inputs: &[&Tensor],
        forward: impl Fn(&B, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        let Some(first) = self.params.first() else {
            return forward(&self.block, &inputs.iter().map(|&input| input.clone()).collect::<Vec<_>>());
        };
        // Even a frozen block joins the graph: it may use trainable tensors of the root unit.
        let runtime = first.runtime.clone();
        let trains = (runtime.config.trains && !self.is_layer) || self.params.iter().any(Param::is_trainable);
        let block = Ordinary {
            masks: runtime.masks.bookmark(),
            runtime,
            unit: self.clone(),
            forward,
            first_run: OnceLock::new(),
        };
        node::apply_if(block, inputs, trains)
    }
}

impl<B: Module + Send + Sync + 'static> Module for Unit<B> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let Some(output) = self.run(&[input], |block, inputs| Ok(vec![block.forward(&inputs[0])?]))?.pop() else {
            bail!("a unit lost its output")
        };
        Ok(output)
    }
}

struct Ordinary<B, F> {
    runtime: Arc<Runtime>,
    unit: Unit<B>,
    forward: F,
    /// Where the first run started.
    masks: Bookmark,
    /// What it gave, in an engine's first step.
    first_run: OnceLock<Excerpt>,
}

impl<B, F> Ordinary<B, F> {
    fn check_second_run(&self, outputs: &[Tensor]) -> Result<()> {
        match self.first_run.get() {
            Some(first) if !first.matches(&Excerpt::of(outputs)?, self.runtime.config.dtype) => {
                let tensor = self.runtime.registry.lock().params[self.unit.params[0].ids.start].name.clone();
                Err(EngineError::RecomputeDiffers { tensor }.into())
            }
            _ => Ok(()),
        }
    }
}

/// The block's own graph, cut off from the outer one.
#[derive(Default)]
struct Graph {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl<B, F> Block for Ordinary<B, F>
where
    B: Send + Sync + 'static,
    F: Fn(&B, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
{
    type Saved = Graph;

    fn params(&self) -> Vec<&Param> {
        self.unit.params.iter().collect()
    }

    fn recomputes(&self) -> bool {
        !self.unit.is_layer
    }

    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, Graph)> {
        // An output may be a view of an input or a weight, or be read by the backward: the engine gets a copy.
        let copies = |outputs: &[Tensor]| outputs.iter().map(|output| output.detach().force_contiguous()).collect();
        let Runtime { config, masks, audit, .. } = &*self.runtime;
        if !needs.backward {
            let outputs = masks.during(|| self.runtime.untracked(|| (self.forward)(&self.unit.block, inputs)))?;
            if audit.is_due() && config.trains && config.recompute && self.recomputes() && self.runtime.is_tracking() {
                _ = self.first_run.set(Excerpt::of(&outputs)?);
            }
            return Result::map(copies(&outputs), |outputs| (outputs, Graph::default()));
        }
        let leaf = |(input, &tracked): (&Tensor, &bool)| match tracked {
            true => Var::from_tensor(input).map(Var::into_inner),
            false => Ok(input.clone()),
        };
        let inputs = inputs.iter().zip(&needs.input_grads).map(leaf).collect::<Result<Vec<_>>>()?;
        let run = || (self.forward)(&self.unit.block, &inputs);
        let outputs = if needs.outputs { masks.during(run) } else { masks.replay(self.masks.clone(), run) }?;
        self.check_second_run(&outputs)?;
        Ok((if needs.outputs { copies(&outputs)? } else { Vec::new() }, Graph { inputs, outputs }))
    }

    fn backward(&self, graph: Graph, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let seeds = graph.outputs.into_iter().zip(output_grads).filter_map(|(output, grad)| Some((output, grad?)));
        nested::backward_from(&self.runtime, seeds, &graph.inputs)
    }
}
