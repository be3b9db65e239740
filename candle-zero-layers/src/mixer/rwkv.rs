//! RWKV-4's two branches. Each blends a token with the one before it, so each leaves its last token as a state.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Activation, Lookup, Runs, Target, Wkv};

use crate::{Branch, Cost, Linear, Run, Size, Tokens, filled_like, side_by_side};

/// How a pass's tokens follow each other. A sample may have none.
#[derive(Clone)]
struct Order {
    runs: Runs,
    /// Each sample's last token. One that has none has ended, so any token will do: nothing reads it again.
    last: Lookup,
}

impl Order {
    fn of(tokens: &Tokens) -> Result<Self> {
        tokens.derived(0, || {
            let ends = tokens.lengths().iter().scan(0, |end, length| {
                *end += length;
                Some(end.saturating_sub(1) as u32)
            });
            let last = Lookup::new(&ends.collect::<Vec<_>>(), tokens.device())?;
            Ok(Self { runs: Runs::new(tokens.lengths(), tokens.device())?, last })
        })
    }
}

/// `N` projections, each of its own blend of a token and the one before it. Each comes after the token's own share.
pub struct Blends<const N: usize>(pub [(Param, Linear); N]);

impl<const N: usize> Blends<N> {
    fn params(&self) -> impl Iterator<Item = &Param> {
        self.0.iter().flat_map(|(share, linear)| [share].into_iter().chain(linear.params()))
    }

    fn operations(&self, tokens: u64) -> f64 {
        self.0.iter().map(|(_, linear)| linear.operations(tokens)).sum()
    }

    /// The projections, each sample's token before these, and its last one. The blends are not kept.
    fn forward(&self, x: &Tensor, before: Option<&Tensor>, run: &Run) -> Result<([Tensor; N], Tensor, Tensor)> {
        let Order { runs, last } = Order::of(run.tokens)?;
        let before = before.cloned().map_or_else(|| filled_like(x, last.len(), x.dim(1)?, 0.0), Ok)?;
        let mut outputs = [(); N].map(|()| x.clone());
        for (output, (share, linear)) in outputs.iter_mut().zip(&self.0) {
            let blended = kernels::blend([x, &before], &runs, &share.weight()?.flatten_all()?)?;
            *output = linear.forward(&blended, &run.keys)?;
        }
        Ok((outputs, before, kernels::embedding(x, &last)?))
    }

    /// The gradients of the `inputs`, which are the tokens and those before them.
    fn backward(
        &self,
        inputs: [&Tensor; 2],
        output_grads: [Tensor; N],
        d_last: Option<&Tensor>,
        run: &Run,
    ) -> Result<(Tensor, Tensor)> {
        let Order { runs, last } = Order::of(run.tokens)?;
        let [dx, d_before] = inputs.map(|input| filled_like(input, input.dim(0)?, input.dim(1)?, 0.0));
        let (dx, d_before) = (Target { tensor: dx?, accumulate: true }, d_before?);
        for ((share, linear), dy) in self.0.iter().zip(output_grads) {
            let values = share.weight()?.flatten_all()?;
            let d_blend = linear.backward(&kernels::blend(inputs, &runs, &values)?, &dy, &run.keys)?;
            let flat = |target: Target| target.tensor.flatten_all().map(|tensor| Target { tensor, ..target });
            let target = share.gradient()?.map(flat).transpose()?;
            kernels::blend_backward(&d_blend, inputs, &runs, &values, [&dx.tensor, &d_before], target.as_ref())?;
        }
        d_last.map_or(Ok(()), |d_last| kernels::embedding_backward(d_last, &last, None, &dx))?;
        Ok((dx.tensor, d_before))
    }
}

/// A `gate` is a receptance with the values that it scales beside it. This gives the gradients of its two halves and,
/// like `activate_backward`, leaves its result in `dy`.
fn gate_backward(gate: Tensor, dy: &Tensor) -> Result<(Tensor, Tensor)> {
    let (d_gate, width) = (kernels::activate_backward(&gate, dy, Activation::Sigmoid, true)?, dy.dim(1)?);
    Ok((d_gate.narrow(1, 0, width)?, d_gate.narrow(1, width, width)?))
}

/// RWKV's mixer: a weighted mean of all earlier tokens' values.
pub struct TimeMixing {
    /// Receptance, key and value.
    pub blends: Blends<3>,
    /// How fast each channel forgets.
    pub decay: Param,
    /// The bonus of the token's own value.
    pub first: Param,
    /// Reads the gated means.
    pub out: Linear,
}

pub struct TimeSaved {
    before: Tensor,
    kv: [Tensor; 2],
    state: Option<Tensor>,
    gate: Tensor,
}

impl TimeMixing {
    fn with_wkv<T>(
        &self,
        [k, v]: &[Tensor; 2],
        state: Option<&Tensor>,
        run: &Run,
        work: impl FnOnce(Wkv) -> Result<T>,
    ) -> Result<T> {
        let (decay, first) = (&self.decay.weight()?, &self.first.weight()?);
        work(Wkv { decay, first, k, v, state, runs: &Order::of(run.tokens)?.runs })
    }
}

impl Branch for TimeMixing {
    type Saved = TimeSaved;

    fn params(&self) -> Vec<&Param> {
        self.blends.params().chain([&self.decay, &self.first]).chain(self.out.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<TimeSaved> {
        let carried = run.state().unwrap_or_default();
        let ([receptance, k, v], before, last) = self.blends.forward(x, carried.first(), run)?;
        let (kv, state) = ([k, v], carried.get(1).cloned());
        let (means, after) = self.with_wkv(&kv, state.as_ref(), run, |wkv| wkv.forward())?;
        run.leave_state(vec![last, after]);
        Ok(TimeSaved { before, kv, state, gate: side_by_side(&[&receptance, &means])? })
    }

    fn finish(&self, saved: &mut TimeSaved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        Ok(self.out.forward_onto(&kernels::activate(&saved.gate, Activation::Sigmoid, true)?, residual, &run.keys)?.0)
    }

    fn backward(&self, saved: TimeSaved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let (TimeSaved { before, kv, state, gate }, d_after) = (saved, run.state_gradient());
        let d_gated = self.out.input_gradient(dy, &run.keys)?;
        let (d_receptance, d_means) = gate_backward(gate, &d_gated)?;
        self.out.write_gradients(&d_gated, &Default::default(), dy, &run.keys)?;
        let targets = [self.decay.gradient()?, self.first.gradient()?];
        let [dk, dv, d_state] = self.with_wkv(&kv, state.as_ref(), run, |wkv| {
            wkv.backward(&side_by_side(&[&d_means])?, d_after.get(1), targets.each_ref().map(Option::as_ref))
        })?;
        drop((kv, d_gated));
        let (dx, d_before) = self.blends.backward([x, &before], [d_receptance, dk, dv], d_after.first(), run)?;
        run.leave_state_gradient(vec![d_before, d_state]);
        Ok(dx)
    }

    fn cost(&self, size: &Size) -> Cost {
        let operations = self.blends.operations(size.tokens) + self.out.operations(size.tokens);
        let inner = self.decay.dims()[0] as u64;
        // The last token, and three sums in f32.
        let state_bytes = size.workload.bytes(size.width) + 3 * 4 * inner;
        Cost { saved: size.tokens * 4 * inner, working: 8 * size.hidden(), operations, state_bytes, ..Cost::default() }
    }
}

/// RWKV's feed-forward network, whose result a receptance gates.
pub struct ChannelMixing {
    /// Receptance and key.
    pub blends: Blends<2>,
    /// Reads the squared keys.
    pub down: Linear,
}

impl Branch for ChannelMixing {
    /// The tokens before these, the keys and the gate.
    type Saved = [Tensor; 3];

    fn params(&self) -> Vec<&Param> {
        self.blends.params().chain(self.down.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        let ([receptance, up], before, last) = self.blends.forward(x, run.state().unwrap_or_default().first(), run)?;
        run.leave_state(vec![last]);
        let down = self.down.forward(&kernels::activate(&up, Activation::ReluSquared, false)?, &run.keys)?;
        Ok([before, up, side_by_side(&[&receptance, &down])?])
    }

    fn finish(&self, [.., gate]: &mut Self::Saved, residual: Option<&Tensor>, _: &Run) -> Result<Tensor> {
        let y = kernels::activate(gate, Activation::Sigmoid, true)?;
        residual.map_or(Ok(()), |residual| kernels::add(residual, &y)).map(|()| y)
    }

    fn backward(&self, [before, up, gate]: Self::Saved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let (d_receptance, d_down) = gate_backward(gate, &side_by_side(&[dy])?)?;
        let d_hidden = self.down.input_gradient(&d_down, &run.keys)?;
        let d_up = kernels::activate_backward(&up, &d_hidden, Activation::ReluSquared, false)?;
        self.down.write_gradients(&d_hidden, &Default::default(), &d_down, &run.keys)?;
        drop((up, d_hidden, d_down));
        let (dx, d_before) =
            self.blends.backward([x, &before], [d_receptance, d_up], run.state_gradient().first(), run)?;
        run.leave_state_gradient(vec![d_before]);
        Ok(dx)
    }

    fn cost(&self, size: &Size) -> Cost {
        let (up, hidden) = (size.tokens * self.blends.0[1].1.outputs() as u64, size.hidden());
        let operations = self.blends.operations(size.tokens) + self.down.operations(size.tokens);
        let (working, state_bytes) = ((2 * up + 4 * hidden).max(8 * hidden), size.workload.bytes(size.width));
        Cost { saved: up + 2 * hidden, working, operations, state_bytes, ..Cost::default() }
    }
}
