//! Qwen3.5's linear attention: a short convolution, the gated delta rule, and a gated norm.

use candle_core::{Result, Tensor, bail};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Activation, Convolution, DeltaSaved, Qkv, Runs};

use crate::norm::FixedNorm;
use crate::{Branch, Cost, Linear, Norm, Run, Size, copy_of, empty_like, in_f32, required, write_rows};

/// A recurrent mixer. It needs each sample's tokens on one rank.
pub struct DeltaRule {
    /// Gives the queries, the keys and the values, in this order.
    pub qkv: Linear,
    /// `[channels, 1, taps]`, for all of those.
    pub convolution: Param,
    /// Gives each value head's logit of its strength, and then each one's time step.
    pub gates: Linear,
    /// For each value head, the logarithm of how fast it forgets.
    pub log_rate: Param,
    /// For each value head, what is added to its time step.
    pub step_bias: Param,
    /// Of each head's output.
    pub norm: Norm,
    /// Gives what that is then multiplied by, before its SiLU.
    pub output_gate: Linear,
    /// Reads all heads' outputs.
    pub out: Linear,
    /// Each serves equally many value heads.
    pub key_heads: usize,
    /// The elements of a query or a key.
    pub key_dim: usize,
}

pub struct DeltaRuleSaved {
    /// The projection's result, the convolution's, and that with queries and keys of a fixed length.
    raw: Tensor,
    mixed: Qkv,
    normed: Qkv,
    gates: Tensor,
    /// Generation keeps none.
    rule: Option<DeltaSaved>,
    output: Tensor,
    /// The output's gate beside the normed output.
    gated: Tensor,
}

impl DeltaRule {
    /// The most elements of a key.
    pub const MAX_KEY_DIM: usize = kernels::DeltaRule::MAX_KEY_DIM;
    /// The most taps of the convolution.
    pub const MAX_TAPS: usize = kernels::Convolution::MAX_TAPS;

    fn views(&self, all: &Tensor) -> Result<Qkv> {
        let width = self.key_heads * self.key_dim;
        let v = all.narrow(1, 2 * width, all.dim(1)? - 2 * width)?;
        Ok(Qkv { q: all.narrow(1, 0, width)?, k: all.narrow(1, width, width)?, v })
    }

    /// A key gets the length 1, and a query that over the root of its size.
    fn norms(&self) -> [FixedNorm; 2] {
        let dim = self.key_dim as f32;
        [dim.recip(), dim.sqrt().recip()].map(|scale| FixedNorm { dim: self.key_dim, scale, eps: 1e-6 / dim })
    }

    fn with_rule<R>(
        &self,
        qkv: &Qkv,
        gates: &Tensor,
        runs: &Runs,
        work: impl FnOnce(kernels::DeltaRule) -> Result<R>,
    ) -> Result<R> {
        let (log_rate, step_bias) = (&in_f32(&self.log_rate)?, &in_f32(&self.step_bias)?);
        work(kernels::DeltaRule { qkv, key_heads: self.key_heads, gates, log_rate, step_bias, runs })
    }

    fn taps(&self) -> Result<Tensor> {
        self.convolution.weight()?.flatten_from(1)
    }

    /// In generation: the convolution of one sample's tokens that follow the rows `before`, and the rows to keep.
    fn convolve_after(&self, before: Option<&Tensor>, raw: &Tensor) -> Result<(Tensor, Tensor)> {
        let (x, weight) = (&Tensor::cat(&Vec::from_iter(before.into_iter().chain([raw])), 0)?, &self.taps()?);
        let (all, new, kept) = (x.dim(0)?, raw.dim(0)?, x.dim(0)?.min(weight.dim(1)?));
        let mixed = Convolution { x, weight, runs: &Runs::new(&[all], x.device())? }.forward()?;
        Ok((mixed.narrow(0, all - new, new)?, copy_of(&x.narrow(0, all - kept, kept)?)?))
    }
}

fn runs(run: &Run) -> Result<Runs> {
    if run.tokens.split.sharers.size() > 1 {
        bail!("the delta rule needs the state of the tokens before, so ranks cannot share a sample");
    }
    run.tokens.derived(0, || Runs::new(run.tokens.lengths(), run.tokens.device()))
}

impl Branch for DeltaRule {
    type Saved = DeltaRuleSaved;

    fn params(&self) -> Vec<&Param> {
        let linears = [&self.qkv, &self.gates, &self.output_gate, &self.out].into_iter().flat_map(Linear::params);
        linears.chain([&self.convolution, &self.log_rate, &self.step_bias]).chain(self.norm.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<DeltaRuleSaved> {
        let (raw, gates, runs) = (self.qkv.forward(x, &run.keys)?, self.gates.forward(x, &run.keys)?, runs(run)?);
        let (before, tokens) = (run.state(), x.dim(0)?);
        let (mixed, last_rows) = match &before {
            Some(before) => self.convolve_after(before.first(), &raw).map(|(mixed, rows)| (mixed, Some(rows)))?,
            None => (Convolution { x: &raw, weight: &self.taps()?, runs: &runs }.forward()?, None),
        };
        let (mixed, [of_q, of_k]) = (self.views(&mixed)?, self.norms());
        let new = || empty_like(x, tokens, self.key_heads * self.key_dim);
        let normed = Qkv { q: new()?, k: new()?, v: mixed.v.clone() };
        of_q.forward(&mixed.q, &normed.q).and_then(|()| of_k.forward(&mixed.k, &normed.k))?;
        let (output, rule) = self.with_rule(&normed, &gates, &runs, |rule| {
            let Some((before, rows)) = before.zip(last_rows) else {
                return rule.forward().map(|(y, saved)| (y, Some(saved)));
            };
            let (output, state) = rule.go_on_from(before.get(1))?;
            run.leave_state(vec![rows, state]);
            Ok((output, None))
        })?;
        let (width, gated) = (output.dim(1)?, empty_like(x, tokens, 2 * output.dim(1)?)?);
        write_rows(&self.output_gate.forward(x, &run.keys)?, &gated.narrow(1, 0, width)?)?;
        self.norm.forward_heads(&output, &gated.narrow(1, width, width)?)?;
        Ok(DeltaRuleSaved { raw, mixed, normed, gates, rule, output, gated })
    }

    fn finish(&self, saved: &mut DeltaRuleSaved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        Ok(self.out.forward_onto(&kernels::activate(&saved.gated, Activation::Silu, true)?, residual, &run.keys)?.0)
    }

    fn backward(&self, saved: DeltaRuleSaved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let DeltaRuleSaved { raw, mixed, normed, gates, rule: of_rule, output, gated } = saved;
        let [d_gate, d_output] = self.out.backward_through_gate(&gated, Activation::Silu, dy, &run.keys)?;
        self.norm.backward_heads(&output, &d_output)?;
        drop((gated, output));
        let (d_mixed, runs, [of_q, of_k]) = (empty_like(x, x.dim(0)?, self.qkv.outputs())?, runs(run)?, self.norms());
        let (grads, targets) = (self.views(&d_mixed)?, [self.log_rate.gradient()?, self.step_bias.gradient()?]);
        let d_gates = self.with_rule(&normed, &gates, &runs, |rule| {
            rule.backward(
                &required(of_rule, "whole samples")?,
                &d_output,
                &grads,
                targets.each_ref().map(Option::as_ref),
            )
        })?;
        of_q.backward(&mixed.q, &grads.q).and_then(|()| of_k.backward(&mixed.k, &grads.k))?;
        drop((mixed, normed));
        let convolution = Convolution { x: &raw, weight: &self.taps()?, runs: &runs };
        let d_raw = convolution.backward(&d_mixed, self.convolution.gradient()?.as_ref())?;
        let dx = self.output_gate.backward_onto(x, &d_gate, self.qkv.backward(x, &d_raw, &run.keys)?, &run.keys)?;
        self.gates.backward_onto(x, &d_gates, dx, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let [qkv, output] = [&self.qkv, &self.output_gate].map(|linear| size.tokens * linear.outputs() as u64);
        let (keys, heads) = (size.tokens * (self.key_heads * self.key_dim) as u64, self.log_rate.dims()[0] as u64);
        let [kept, passing] =
            kernels::DeltaRule::elements(size.tokens, size.workload.rows, heads, size.workload.on_gpu);
        let linears = [&self.qkv, &self.gates, &self.output_gate].map(|linear| linear.operations(size.tokens));
        Cost {
            saved: 2 * qkv + 2 * keys + 3 * output + kept,
            working: size.hidden() + (3 * output).max(qkv + passing),
            operations: linears.iter().sum::<f64>() + 16.0 * output as f64 * self.key_dim as f64,
            last_operations: self.out.operations(size.tokens),
            ..Cost::default()
        }
    }
}
