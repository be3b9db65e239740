//! The gated delta rule and its gradients against the twin's autograd in f64.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_zero_kernels::{DeltaRule, Qkv, Runs, twin};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
struct Case {
    lengths: &'static [usize],
    key_heads: usize,
    heads: usize,
    key_dim: usize,
    value_dim: usize,
    /// Of the first head. At -4 a state outlasts a chunk, and at 3 it is gone after a token.
    log_rate: f32,
}

const PLAIN: Case =
    Case { lengths: &[150, 1, 0, 64, 17], key_heads: 1, heads: 2, key_dim: 16, value_dim: 24, log_rate: -4.0 };

impl Case {
    /// q, k, v, the gates, the two vectors, and the output's gradient.
    fn operands(&self, backend: &Backend) -> Result<[Tensor; 7]> {
        let tokens: usize = self.lengths.iter().sum();
        // Keys that are alike, as a language's are, make the rule overwrite much.
        let unit = |seed| {
            let heads = (random((tokens * self.key_heads, self.key_dim), seed)? + 0.4)?;
            let heads = heads.broadcast_div(&heads.sqr()?.sum_keepdim(1)?.sqrt()?)?;
            among_columns(backend, &heads.reshape((tokens, ()))?, 8)
        };
        let values = |seed| among_columns(backend, &random((tokens, self.heads * self.value_dim), seed)?, 16);
        let gates = backend.place(&(random((tokens, 2 * self.heads), 4)? * 3.0)?)?;
        let log_rate = Tensor::from_iter((0..self.heads).map(|head| self.log_rate + head as f32), &backend.device)?;
        Ok([unit(1)?, unit(2)?, values(3)?, gates, log_rate, backend.f32().random(self.heads, 5)?, values(6)?])
    }

    fn with_rule<R>(&self, all: &[Tensor], work: impl FnOnce(DeltaRule) -> Result<R>) -> Result<R> {
        let (qkv, runs) = (
            &Qkv { q: all[0].clone(), k: all[1].clone(), v: all[2].clone() },
            &Runs::new(self.lengths, all[0].device())?,
        );
        work(DeltaRule { qkv, key_heads: self.key_heads, gates: &all[3], log_rate: &all[4], step_bias: &all[5], runs })
    }

    fn matches_twin(&self) -> Result<()> {
        for backend in backends()? {
            let all = self.operands(&backend)?;
            let exact = |tensor| Ok(Var::from_tensor(&on_host(tensor)?.to_dtype(DType::F64)?)?.into_inner());
            let inputs = all.iter().map(exact).collect::<Result<Vec<_>>>()?;
            // autograd's walk takes a frame of the stack for each op of each token.
            let (expected, expected_grads) = std::thread::scope(|scope| {
                let run = || {
                    let y = self.with_rule(&inputs, |rule| twin::delta_rule(&rule))?;
                    let grads = (&y * &inputs[6])?.sum_all()?.backward()?;
                    Result::Ok((
                        y.detach(),
                        Vec::from_iter(inputs[..6].iter().map(|input| grads.get(input).unwrap().detach())),
                    ))
                };
                std::thread::Builder::new().stack_size(1 << 28).spawn_scoped(scope, run).unwrap().join().unwrap()
            })?;

            let poisoned = |like: &Tensor| among_columns(&backend, &(on_host(like)? * f64::NAN)?, 8);
            let grads = Qkv { q: poisoned(&all[0])?, k: poisoned(&all[1])?, v: poisoned(&all[2])? };
            let outs = [
                Output::new(&backend.f32(), self.heads, 1, false)?,
                Output::new(&backend.f32(), self.heads, 0, false)?,
            ];
            let (y, d_gates) = self.with_rule(&all, |rule| {
                let (y, saved) = rule.forward()?;
                Ok((y, rule.backward(&saved, &all[6], &grads, outs.each_ref().map(|out| Some(&out.target)))?))
            })?;
            // On tensor cores, the state and three results on the way are rounded too.
            let tolerance = if backend.dtype == DType::F32 { 1e-5 } else { 3.0 * backend.tolerance() };
            assert_close(&format!("the output of {self:?} on {backend:?}"), &y, &expected, tolerance)?;
            let actual = [&grads.q, &grads.k, &grads.v, &d_gates, &outs[0].target.tensor, &outs[1].target.tensor];
            for (index, (actual, expected)) in actual.into_iter().zip(&expected_grads).enumerate() {
                // The vectors' gradients are sums of terms that mostly cancel.
                let tolerance = if index < 4 { tolerance } else { 5.0 * tolerance };
                assert_close(&format!("gradient {index} of {self:?} on {backend:?}"), actual, expected, tolerance)?;
            }
        }
        Ok(())
    }
}

#[test]
fn rows_longer_and_shorter_than_a_chunk() -> Result<()> {
    PLAIN.matches_twin()?;
    Case { lengths: &[70, 3], key_heads: 2, key_dim: 128, value_dim: 128, ..PLAIN }.matches_twin()
}

#[test]
fn strong_decay() -> Result<()> {
    Case { lengths: &[67], log_rate: 2.0, ..PLAIN }.matches_twin()
}

#[test]
fn awkward_head_sizes() -> Result<()> {
    let case = Case { lengths: &[66, 2], key_heads: 2, heads: 6, ..PLAIN };
    Case { key_dim: 6, value_dim: 5, ..case }.matches_twin()?;
    Case { key_dim: 8, value_dim: 72, ..case }.matches_twin()?;
    Case { key_dim: 136, value_dim: 16, key_heads: 1, heads: 1, ..case }.matches_twin()
}

#[test]
fn going_on_from_a_state_equals_one_pass() -> Result<()> {
    let case = Case { lengths: &[100], ..PLAIN };
    for backend in backends()? {
        let (all, mut state, mut parts) = (case.operands(&backend)?, None, Vec::new());
        for (first, lengths) in [(0, &[70]), (70, &[1]), (71, &[29])] {
            let rows = |own: &Tensor| if own.rank() == 2 { own.narrow(0, first, lengths[0]) } else { Ok(own.clone()) };
            let own = all.iter().map(rows).collect::<Result<Vec<_>>>()?;
            let (y, after) = Case { lengths, ..case }.with_rule(&own, |rule| rule.go_on_from(state.as_ref()))?;
            parts.push(y.to_device(&Device::Cpu)?);
            state = Some(after);
        }
        let (whole, _) = case.with_rule(&all, |rule| rule.forward())?;
        assert_close(&format!("{backend:?}"), &Tensor::cat(&parts, 0)?, &whole, 3.0 * backend.tolerance())?;
    }
    Ok(())
}
