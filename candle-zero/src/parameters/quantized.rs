//! Which of a model's matrices are held in NF4.

use candle_core::{Result, bail};

use super::{Home, Registry};
use crate::config::ZeroConfig;

impl Registry {
    /// Once the model is built.
    pub fn choose_quantized(&mut self, config: &ZeroConfig) -> Result<()> {
        let (weights, asked) = (&self.weights, self.weights.quantization());
        let has_stored = self.params.iter().any(|param| weights.nf4_of(&param.name).is_some());
        if config.trains && config.lora.is_none() && (has_stored || asked.is_some()) {
            bail!(
                "weights in NF4 cannot be trained: train an adapter on them (--lora-r), or use unquantized weights \
                 without --quantize"
            );
        }
        let is_free = |param: &&mut super::Declared| !param.is_in_adapter && param.home != Home::Root;
        for param in self.params.iter_mut().filter(|param| param.role.is_multiplied).filter(is_free) {
            // The choice of a class or of an expert turns on small differences.
            let is_coarse = !param.role.is_table && !param.role.is_router && param.shape.elem_count() > 0;
            param.format.nf4 = weights.nf4_of(&param.name).or(asked.filter(|_| is_coarse));
        }
        if asked.is_some() && self.params.iter().all(|param| param.format.nf4.is_none()) {
            bail!("there is nothing to quantize: the model has no frozen linear layer but its head");
        }
        Ok(())
    }
}
