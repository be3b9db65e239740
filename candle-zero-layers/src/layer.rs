//! A layer as one unit and one node of the graph, and a stack of them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Error, Result, Tensor};
use candle_zero::{Block, Needs, Param, Placement};
use candle_zero_kernels as kernels;

use crate::sublayer::AnySublayer;
use crate::{Activations, Branch, Carried, Cost, Run, SideInputs, Size, Sublayer, Tokens, copy_of, in_f32, required};

/// A mixer, perhaps attention to an encoder's output, and a feed-forward network.
pub struct Layer {
    /// Each with its number, which is the same in layers that have fewer.
    sublayers: Vec<(usize, Box<dyn AnySublayer>)>,
    sharing: Option<Sharing>,
    scale: Option<Param>,
}

/// A layer's part in a set of keys and values that several attend to. Each set has a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Its mixer makes them.
    Gives(usize),
    /// Its mixer reads them.
    Takes(usize),
}

impl Layer {
    /// The mixer lets tokens see each other, and the feed-forward network follows it.
    pub fn new(mixer: Sublayer<impl Branch>, feed_forward: Sublayer<impl Branch>) -> Self {
        Self { sublayers: vec![(0, Box::new(mixer)), (2, Box::new(feed_forward))], sharing: None, scale: None }
    }

    /// With a third sublayer between the two.
    pub fn with_cross_attention(mut self, attention: Sublayer<impl Branch>) -> Self {
        self.sublayers.insert(1, (1, Box::new(attention)));
        self
    }

    /// With a further sublayer after the feed-forward network.
    pub fn followed_by(mut self, last: Sublayer<impl Branch>) -> Self {
        self.sublayers.push((3, Box::new(last)));
        self
    }

    /// With keys and values in common with other layers.
    pub fn with_sharing(self, sharing: Option<Sharing>) -> Self {
        Self { sharing, ..self }
    }

    /// Its whole output is multiplied by the one element of `scale`, which is not trained.
    pub fn with_scale(self, scale: Param) -> Self {
        Self { scale: Some(scale.frozen()), ..self }
    }

    /// A layer's output, or the gradient of that, times its scale.
    fn scaled(&self, x: Tensor) -> Result<Tensor> {
        self.scale.as_ref().map_or(Ok(x.clone()), |scale| kernels::converted(&x, Some(&in_f32(scale)?), x.dtype()))
    }

    /// The sum of its sublayers' costs, and the operations that its backward does again even without a recompute.
    fn cost(&self, size: &Size) -> (Cost, f64) {
        let costs = self.sublayers.iter().map(|(_, sublayer)| sublayer.cost(size));
        costs.fold(Default::default(), |(sum, redone), (own, own_redone)| (sum.then(own), redone + own_redone))
    }
}

/// What all layers of a stack share in one pass.
#[derive(Clone)]
pub struct Pass {
    /// What it is over.
    pub tokens: Tokens,
    /// A [`RelativeBias`](crate::RelativeBias)'s result.
    pub bias: Option<Tensor>,
    /// An encoder's output, with what it was made from.
    pub source: Option<(Tensor, Tokens)>,
    /// Nothing, or an input for each layer that only that one reads.
    pub own_inputs: Vec<Tensor>,
    /// If it is one of several over the same samples.
    pub carried: Option<Carried>,
}

impl Pass {
    /// Over whole samples, with nothing besides.
    pub fn new(tokens: &Tokens) -> Self {
        Self { tokens: tokens.clone(), bias: None, source: None, own_inputs: Vec::new(), carried: None }
    }
}

/// Layers that run one after another.
pub struct Stack(Vec<Arc<Layer>>);

impl FromIterator<Layer> for Stack {
    fn from_iter<I: IntoIterator<Item = Layer>>(layers: I) -> Self {
        Self(layers.into_iter().map(Arc::new).collect())
    }
}

impl Stack {
    /// Runs each layer as a node of the graph, which the engine recomputes if it is set to.
    pub fn apply(&self, x: Tensor, pass: &Pass) -> Result<Tensor> {
        let (source, source_tokens) = pass.source.clone().unzip();
        let mut given = HashMap::new();
        self.0.iter().enumerate().try_fold(x, |x, (number, layer)| {
            let (tokens, source_tokens, carried) = (pass.tokens.clone(), source_tokens.clone(), pass.carried.clone());
            let shared = if let Some(Sharing::Takes(set)) = layer.sharing { given.get(&set).cloned() } else { None };
            let own = pass.own_inputs.get(number).cloned();
            let mut side = SideInputs { bias: pass.bias.clone(), source: source.clone(), own, shared };
            let has_side = side.all().map(|input| input.is_some());
            let call = LayerCall { layer: layer.clone(), number, tokens, source_tokens, carried, has_side };
            // The side inputs are inputs of every layer's node, so that each gets its gradient from all of them.
            let inputs: Vec<&Tensor> =
                [&x].into_iter().chain(side.all().into_iter().flatten().map(|own| &*own)).collect();
            let mut outputs = candle_zero::apply(call, &inputs)?;
            if let Some(Sharing::Gives(set)) = layer.sharing {
                given.insert(set, only(outputs.pop())?);
            }
            only(outputs.pop())
        })
    }

    /// Adds what it takes to `all`, which has the stacks that run before it. It counts a norm that follows it.
    pub fn add_cost(&self, size: &Size, all: &mut Activations) {
        let (workload, zero, input) = (size.workload, size.workload.zero, size.hidden());
        let limit = if zero.recompute { zero.recompute_layers.unwrap_or(usize::MAX) } else { 0 };
        let recomputed = limit.saturating_sub(all.layers);
        let offloads = zero.offload_activations != Placement::Device;
        // The running layer's and the next one's are on the device, which on the CPU also has the disk's buffers.
        let on_device = if offloads { 3 - usize::from(workload.on_gpu) } else { usize::MAX };
        let (kept_before, layer_before) = (all.kept, std::mem::take(&mut all.layer));
        for (number, (cost, redone)) in self.0.iter().map(|layer| layer.cost(size)).enumerate() {
            let restart = input + u64::from(zero.keep_attention) * cost.kept;
            if number < recomputed {
                all.offloaded += workload.bytes(u64::from(offloads) * restart);
                all.kept += workload.bytes(u64::from(number < on_device) * restart);
                all.redone_operations += cost.operations + f64::from(!zero.keep_attention) * cost.spared_operations;
            } else {
                all.kept += workload.bytes(cost.saved);
                all.redone_operations += redone;
            }
            // By then the norm's two tensors are gone. A GPU's pool has gaps of about four such tensors, or of half of what
            // a backward works in.
            let rebuilt = if recomputed >= self.0.len() { cost.saved - restart } else { 0 };
            let gaps = if workload.on_gpu { (4 * input).max(cost.working / 2) } else { 0 };
            all.layer = all.layer.max(workload.bytes((cost.working + rebuilt + gaps).saturating_sub(2 * input)));
            if all.layers == 0 {
                all.last_layer = workload.bytes(cost.working + cost.saved + u64::from(zero.recompute) * gaps);
            }
            all.forward.products += cost.operations + cost.last_operations;
            all.forward.attention += cost.spared_operations;
            all.forward.saved_bytes += workload.bytes(cost.saved) as f64;
            all.cached += workload.bytes(cost.cached);
            all.layers += 1;
        }
        all.kept += workload.bytes(2 * input);
        // What this stack keeps is gone before the backward of an earlier one begins.
        all.layer = all.layer.max(layer_before.saturating_sub(all.kept - kept_before));
    }

    /// The sum of its layers' costs.
    pub fn total_cost(&self, size: &Size) -> Cost {
        self.0.iter().map(|layer| layer.cost(size).0).fold(Cost::default(), Cost::then)
    }
}

fn only(tensor: Option<Tensor>) -> Result<Tensor> {
    tensor.ok_or_else(|| Error::Msg("a layer has lost its output, or the gradient of that".to_owned()))
}

/// It holds no tensor of the graph, which would keep the graph alive.
struct LayerCall {
    layer: Arc<Layer>,
    number: usize,
    tokens: Tokens,
    source_tokens: Option<Tokens>,
    carried: Option<Carried>,
    /// Which of the side inputs follow the input.
    has_side: [bool; 4],
}

impl LayerCall {
    fn run<'a>(&'a self, side: SideInputs, needs: Option<&'a Needs>) -> Run<'a> {
        Run {
            tokens: &self.tokens,
            source_tokens: self.source_tokens.as_ref(),
            keys: Default::default(),
            side,
            is_second: needs.is_none_or(|needs| !needs.outputs),
            kept: needs.map(|needs| needs.kept.iter()).unwrap_or_default(),
            carried: self.carried.as_ref(),
            place: (self.number, 0),
        }
    }

    fn present<'a>(&self, side: &'a mut SideInputs) -> impl Iterator<Item = &'a mut Option<Tensor>> + use<'a> {
        side.all().into_iter().zip(self.has_side).filter_map(|(place, is_there)| is_there.then_some(place))
    }

    fn enter(&self, sublayer: usize, run: &mut Run) {
        (run.place.1, run.keys) = (sublayer, self.tokens.dropout_keys().of_sublayer(self.number, sublayer));
    }
}

impl Block for LayerCall {
    type Saved = Vec<Box<dyn Any + Send>>;

    fn params(&self) -> Vec<&Param> {
        self.layer.sublayers.iter().flat_map(|(_, sublayer)| sublayer.params()).chain(&self.layer.scale).collect()
    }

    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, Self::Saved)> {
        let mut run = self.run(SideInputs::default(), Some(needs));
        self.present(&mut run.side).zip(&inputs[1..]).for_each(|(place, input)| *place = Some(input.clone()));
        let (mut x, mut all) = (Some(inputs[0].clone()), Vec::new());
        for (number, sublayer) in &self.layer.sublayers {
            self.enter(*number, &mut run);
            let (y, saved) =
                sublayer.forward(&only(x)?, needs.outputs || all.len() + 1 < self.layer.sublayers.len(), &mut run)?;
            x = y;
            all.push(saved);
        }
        let mut outputs = Vec::from_iter(x.map(|x| self.layer.scaled(x)).transpose()?);
        if needs.outputs && matches!(self.layer.sharing, Some(Sharing::Gives(_))) {
            // The engine takes an output's storage over.
            outputs.push(copy_of(&required(run.side.shared, "a mixer that gives keys and values")?)?);
        }
        Ok((outputs, all))
    }

    fn attention_of(&self, saved: Self::Saved) -> Vec<Tensor> {
        self.layer.sublayers.iter().zip(saved).flat_map(|((_, sublayer), saved)| sublayer.keep(saved)).collect()
    }

    fn backward(&self, saved: Self::Saved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let mut output_grads = output_grads.into_iter();
        let mut dx = self.layer.scaled(only(output_grads.next().flatten())?)?;
        let mut run = self.run(SideInputs { shared: output_grads.next().flatten(), ..SideInputs::default() }, None);
        for ((number, sublayer), saved) in self.layer.sublayers.iter().zip(saved).rev() {
            self.enter(*number, &mut run);
            dx = sublayer.backward(saved, &dx, &mut run)?;
        }
        Ok([Some(dx)].into_iter().chain(self.present(&mut run.side).map(Option::take)).collect())
    }
}
