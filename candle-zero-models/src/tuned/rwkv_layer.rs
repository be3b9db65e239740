//! An RWKV-4 layer on one segment of a batch: time mixing, then channel mixing.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Device, Result, Tensor};
use candle_zero::{Block, Needs, Param};
use candle_zero_kernels::{self as kernels, Activation, Lookup, Runs, Target, Wkv};

use super::norm::{Norm, Normed};
use super::projection::Projection;
use super::tokens::Noise;

/// How a segment's tokens follow each other.
#[derive(Clone)]
pub(super) struct Order {
    runs: Runs,
    /// Each sample's last token. One that has none has ended, so any token will do: nothing reads it again.
    last: Lookup,
}

impl Order {
    /// For samples with so many tokens in the segment, which may be none.
    pub fn new(lengths: &[usize], device: &Device) -> Result<Self> {
        let mut end = 0;
        let last = lengths.iter().map(|length| {
            end += length;
            end.saturating_sub(1) as u32
        });
        Ok(Self { runs: Runs::new(lengths, device)?, last: Lookup::new(&last.collect::<Vec<_>>(), device)? })
    }
}

/// What a layer's next segment needs of each sample, or its gradient.
#[derive(Clone)]
pub(super) struct State {
    /// The last token's input to the time mixing, after its norm.
    time: Tensor,
    wkv: Tensor,
    /// The same for the channel mixing.
    channel: Tensor,
}

/// Takes a [`State`] from one call of a layer to another, outside the graph. Empty is a state of zeros.
#[derive(Clone, Default)]
pub(super) struct Carry(Arc<Mutex<Option<State>>>);

impl Carry {
    fn get(&self) -> Option<State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set(&self, state: State) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(state);
    }
}

/// How both sublayers begin: a norm, then `N` projections, each of its own blend of a token and the one before it.
pub(super) struct Mixer<const N: usize> {
    pub norm: Norm,
    /// Each with the token's own share.
    pub branches: [(Param, Projection); N],
}

/// The blends are not kept: the backward makes them again.
pub(super) struct MixerSaved {
    normed: Normed,
    carried: Tensor,
}

fn zeros_beside(matrix: &Tensor, rows: usize) -> Result<Tensor> {
    let zeros = kernels::empty((rows, matrix.dim(1)?), matrix.dtype(), matrix.device())?;
    kernels::fill(&zeros, 0.0).map(|()| zeros)
}

/// A contiguous copy of row views of one shape. candle's copies are several times slower on a GPU.
fn side_by_side(parts: &[&Tensor]) -> Result<Tensor> {
    let (rows, width) = parts[0].dims2()?;
    let joined = kernels::empty((rows, parts.len() * width), parts[0].dtype(), parts[0].device())?;
    for (index, part) in parts.iter().enumerate() {
        Target { tensor: joined.narrow(1, index * width, width)?, accumulate: false }.store_rows(part)?;
    }
    Ok(joined)
}

impl<const N: usize> Mixer<N> {
    fn params(&self) -> impl Iterator<Item = &Param> {
        let branches = self.branches.iter().flat_map(|(share, linear)| [share].into_iter().chain(linear.params()));
        self.norm.params().chain(branches)
    }

    /// The projections, and what the next segment is to be given as `carried`.
    fn forward(
        &self,
        x: &Tensor,
        carried: Option<Tensor>,
        call: &LayerCall,
    ) -> Result<([Tensor; N], Tensor, MixerSaved)> {
        let Order { runs, last } = &call.order;
        let (normed, carried) = (self.norm.forward(x)?, carried.map_or_else(|| zeros_beside(x, last.len()), Ok)?);
        let mut outputs = [(); N].map(|()| x.clone());
        for (output, (share, linear)) in outputs.iter_mut().zip(&self.branches) {
            let blended = kernels::blend([&normed.y, &carried], runs, &share.weight()?.flatten_all()?)?;
            *output = linear.forward(&blended, &call.noise)?;
        }
        Ok((outputs, kernels::embedding(&normed.y, last)?, MixerSaved { normed, carried }))
    }

    /// The gradients of the input, with `residual_grad`, and of what was carried in.
    fn backward(
        &self,
        saved: MixerSaved,
        output_grads: [Tensor; N],
        d_last: Option<&Tensor>,
        residual_grad: &Tensor,
        LayerCall { order, noise, .. }: &LayerCall,
    ) -> Result<(Tensor, Tensor)> {
        let inputs = [&saved.normed.y, &saved.carried];
        let [d_normed, d_carried] = inputs.map(|input| zeros_beside(input, input.dim(0)?));
        let (d_normed, d_carried) = (Target { tensor: d_normed?, accumulate: true }, d_carried?);
        for ((share, linear), dy) in self.branches.iter().zip(output_grads) {
            let values = share.weight()?.flatten_all()?;
            let d_blend = linear.backward(&kernels::blend(inputs, &order.runs, &values)?, &dy, noise)?;
            let flat = |target: Target| target.tensor.flatten_all().map(|tensor| Target { tensor, ..target });
            let target = share.gradient()?.map(flat).transpose()?;
            kernels::blend_backward(
                &d_blend,
                inputs,
                &order.runs,
                &values,
                [&d_normed.tensor, &d_carried],
                target.as_ref(),
            )?;
        }
        d_last.map_or(Ok(()), |d_last| kernels::embedding_backward(d_last, &order.last, None, &d_normed))?;
        Ok((self.norm.backward(saved.normed.saved, &d_normed.tensor, Some(residual_grad))?, d_carried))
    }
}

pub(super) struct Layer {
    /// Receptance, key and value.
    pub time: Mixer<3>,
    pub decay: Param,
    pub first: Param,
    pub time_output: Projection,
    /// Receptance and key.
    pub channel: Mixer<2>,
    pub channel_output: Projection,
}

pub(super) struct LayerCall {
    pub layer: Arc<Layer>,
    pub order: Order,
    pub noise: Noise,
    /// What the segment before has left.
    pub before: Carry,
    /// Takes what this one leaves.
    pub after: Carry,
    /// The backward finds the gradient of `after` here, and leaves that of `before`.
    pub gradient: Carry,
}

/// A `gate` is a receptance with the values that it scales beside it.
pub(super) struct TimeSaved {
    mixer: MixerSaved,
    k: Tensor,
    v: Tensor,
    state: Option<Tensor>,
    gate: Tensor,
}

pub(super) struct ChannelSaved {
    mixer: MixerSaved,
    up: Tensor,
    gate: Tensor,
}

/// The gradients of a gate's two halves. Like `activate_backward`, it leaves the gate's result in `dy`.
fn gate_backward(gate: Tensor, dy: &Tensor) -> Result<(Tensor, Tensor)> {
    let (d_gate, width) = (kernels::activate_backward(&gate, dy, Activation::Sigmoid, true)?, dy.dim(1)?);
    Ok((d_gate.narrow(1, 0, width)?, d_gate.narrow(1, width, width)?))
}

impl LayerCall {
    fn with_wkv<T>(
        &self,
        k: &Tensor,
        v: &Tensor,
        state: Option<&Tensor>,
        run: impl FnOnce(Wkv) -> Result<T>,
    ) -> Result<T> {
        let (decay, first) = (&self.layer.decay.weight()?, &self.layer.first.weight()?);
        run(Wkv { decay, first, k, v, state, runs: &self.order.runs })
    }

    fn channel_backward(&self, saved: ChannelSaved, dy: &Tensor, after: Option<&State>) -> Result<(Tensor, Tensor)> {
        let (Layer { channel, channel_output, .. }, ChannelSaved { mixer, up, gate }) = (&*self.layer, saved);
        let (d_receptance, d_down) = gate_backward(gate, &side_by_side(&[dy])?)?;
        let d_hidden = channel_output.input_gradient(&d_down, &self.noise)?;
        let d_up = kernels::activate_backward(&up, &d_hidden, Activation::ReluSquared, false)?;
        channel_output.weight_gradients(&d_hidden, &[], &d_down, &self.noise)?;
        drop((up, d_hidden, d_down));
        channel.backward(mixer, [d_receptance, d_up], after.map(|state| &state.channel), dy, self)
    }

    /// The gradients of the input, of the carried token and of the recurrence's state.
    fn time_backward(&self, saved: TimeSaved, dy: &Tensor, after: Option<&State>) -> Result<[Tensor; 3]> {
        let (Layer { time, decay, first, time_output, .. }, TimeSaved { mixer, k, v, state, gate }) =
            (&*self.layer, saved);
        let d_gated = time_output.input_gradient(dy, &self.noise)?;
        let (d_receptance, d_means) = gate_backward(gate, &d_gated)?;
        time_output.weight_gradients(&d_gated, &[], dy, &self.noise)?;
        let targets = [decay.gradient()?, first.gradient()?];
        let [dk, dv, d_state] = self.with_wkv(&k, &v, state.as_ref(), |wkv| {
            wkv.backward(
                &side_by_side(&[&d_means])?,
                after.map(|state| &state.wkv),
                targets.each_ref().map(Option::as_ref),
            )
        })?;
        drop((k, v, d_gated));
        let (dx, d_carried) = time.backward(mixer, [d_receptance, dk, dv], after.map(|state| &state.time), dy, self)?;
        Ok([dx, d_carried, d_state])
    }
}

impl Block for LayerCall {
    type Saved = (TimeSaved, ChannelSaved);

    fn params(&self) -> Vec<&Param> {
        let Layer { time, decay, first, time_output, channel, channel_output } = &*self.layer;
        let of_time = time.params().chain([decay, first]).chain(time_output.params());
        of_time.chain(channel.params()).chain(channel_output.params()).collect()
    }

    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, Self::Saved)> {
        let (layer, before) = (&*self.layer, self.before.get());
        let carried = |part: fn(&State) -> &Tensor| before.as_ref().map(part).cloned();

        let ([receptance, k, v], time, mixer) = layer.time.forward(&inputs[0], carried(|state| &state.time), self)?;
        let state = carried(|state| &state.wkv);
        let (means, wkv) = self.with_wkv(&k, &v, state.as_ref(), |wkv| wkv.forward())?;
        let gate = side_by_side(&[&receptance, &means])?;
        drop((receptance, means));
        let gated = kernels::activate(&gate, Activation::Sigmoid, true)?;
        let (x, _) = layer.time_output.forward_onto(&gated, &inputs[0], &None, &self.noise)?;
        let of_time = TimeSaved { mixer, k, v, state, gate };
        drop(gated);

        let ([receptance, up], channel, mixer) = layer.channel.forward(&x, carried(|state| &state.channel), self)?;
        let down =
            layer.channel_output.forward(&kernels::activate(&up, Activation::ReluSquared, false)?, &self.noise)?;
        let gate = side_by_side(&[&receptance, &down])?;
        drop((receptance, down));
        let mut outputs = Vec::new();
        if needs.outputs {
            let y = kernels::activate(&gate, Activation::Sigmoid, true)?;
            super::add_to(&y, &x)?;
            outputs.push(y);
            self.after.set(State { time, wkv, channel });
        }
        Ok((outputs, (of_time, ChannelSaved { mixer, up, gate })))
    }

    fn backward(
        &self,
        (of_time, of_channel): Self::Saved,
        output_grads: Vec<Option<Tensor>>,
    ) -> Result<Vec<Option<Tensor>>> {
        let after = self.gradient.get();
        let (dx, channel) = self.channel_backward(of_channel, &super::only(output_grads)?, after.as_ref())?;
        let [dx, time, wkv] = self.time_backward(of_time, &dx, after.as_ref())?;
        self.gradient.set(State { time, wkv, channel });
        Ok(vec![Some(dx)])
    }
}
