//! The gated delta rule in plain tensor ops.

use candle_core::{Result, Tensor};

use super::DeltaRule;

/// The output of [`DeltaRule::forward`], a token at a time and in the operands' type.
pub fn delta_rule(rule: &DeltaRule) -> Result<Tensor> {
    let (tokens, heads) = (rule.gates.dim(0)?, rule.log_rate.elem_count());
    let for_each_head = |keys: &Tensor| {
        let keys = keys.reshape((tokens, rule.key_heads, 1, ()))?;
        keys.repeat((1, 1, heads / rule.key_heads, 1))?.reshape((tokens, heads, (), 1))
    };
    let (q, k, v) =
        (for_each_head(&rule.qkv.q)?, for_each_head(&rule.qkv.k)?, rule.qkv.v.reshape((tokens, heads, 1, ()))?);
    let strengths = (rule.gates.narrow(1, 0, heads)?.neg()?.exp()? + 1.0)?.recip()?.reshape((tokens, heads, 1, 1))?;
    let steps = (rule.gates.narrow(1, heads, heads)?.broadcast_add(rule.step_bias)?.exp()? + 1.0)?.log()?;
    let decays = steps.broadcast_mul(&rule.log_rate.exp()?)?.neg()?.exp()?.reshape((tokens, heads, 1, 1))?;
    let mut outputs = Vec::new();
    for &length in rule.runs.lengths.iter() {
        let mut state = Tensor::zeros((heads, k.dim(2)?, v.dim(3)?), v.dtype(), v.device())?;
        for token in outputs.len()..outputs.len() + length {
            let read = |state: &Tensor, with: &Tensor| with.get(token)?.transpose(1, 2)?.contiguous()?.matmul(state);
            state = state.broadcast_mul(&decays.get(token)?)?;
            let update = (v.get(token)? - read(&state, &k)?)?.broadcast_mul(&strengths.get(token)?)?;
            state = (state + k.get(token)?.matmul(&update)?)?;
            outputs.push(read(&state, &q)?.flatten_all()?);
        }
    }
    Tensor::stack(&outputs, 0)
}
