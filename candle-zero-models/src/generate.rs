//! Greedy generation.

use candle_core::{DType, Result, bail};
use candle_zero::Engine;

use crate::Model;

impl Model {
    /// The most likely continuation of `prompt`, token by token, without the stop token that ends it. It
    /// also ends with the model's [positions](crate::ModelSpec::longest_answer).
    ///
    /// Every rank must call it, each with any prompt. A rank that has its answer keeps running the model until all do,
    /// since the others need its shards.
    pub fn generate(
        &self,
        engine: &Engine,
        prompt: &[u32],
        max_new_tokens: usize,
        stop_tokens: &[u32],
    ) -> Result<Vec<u32>> {
        let max_new_tokens = max_new_tokens.min(self.spec.longest_answer(prompt)?);
        engine.no_grad(|| {
            let mut decoder = self.network.decoder()?;
            let (mut answer, mut next_input) = (Vec::new(), prompt.to_vec());
            let mut is_open = max_new_tokens > 0;
            while engine.group().max(is_open.into())? > 0.0 {
                let logits = decoder.next_logits(&next_input)?.to_dtype(DType::F32)?;
                if engine.dtype() == DType::F16 && !logits.sum_all()?.to_scalar::<f32>()?.is_finite() {
                    bail!("the logits are not finite in f16. Activations may pass 65504, as T5's often do: use bf16");
                }
                let token = logits.argmax(0)?.to_scalar::<u32>()?;
                is_open &= !stop_tokens.contains(&token);
                answer.extend(is_open.then_some(token));
                is_open &= answer.len() < max_new_tokens;
                next_input = vec![token];
            }
            Ok(answer)
        })
    }
}
