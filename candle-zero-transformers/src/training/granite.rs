//! Granite's multipliers.

use crate::models::granite::Granite;

impl Granite {
    /// Sets `embedding_multiplier`, `attention_multiplier`, `residual_multiplier` and `logits_scaling` of
    /// `config.json`, which upstream's [`Config`](crate::models::granite::Config) has no fields for.
    pub fn set_multipliers(&mut self, embedding: f64, attention: f64, residual: f64, logits_scaling: f64) {
        (self.embedding_scale, self.logit_scale) = (embedding, logits_scaling.recip());
        for block in &mut self.blocks {
            (block.attn.scale, block.residual_scale) = (attention, residual);
        }
    }
}
