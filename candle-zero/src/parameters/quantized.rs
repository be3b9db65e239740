//! Which of a model's matrices are held in NF4 or FP8.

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
        self.choose_fp8(config)
    }

    /// Frozen weights have no master copy to be saved from, and the model holds tied ones itself. Those keep their type,
    /// and are quantized for each product.
    fn choose_fp8(&mut self, config: &ZeroConfig) -> Result<()> {
        let mut multiplied = self.params.iter_mut().filter(|param| param.is_multiplied_in_fp8(config)).peekable();
        if config.fp8 && multiplied.peek().is_none() {
            bail!("--fp8 has nothing to act on: the model has no linear layer of candle-zero's but its head");
        }
        for param in multiplied {
            param.format.is_fp8 = param.trainable && param.unit_name().is_some() && param.format.dtype.is_none();
        }
        Ok(())
    }
}
