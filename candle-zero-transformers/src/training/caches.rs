//! `clear_kv_cache` for the decoders that lack it. Without it, a step would attend to the keys of the step before.

use crate::models::{based, bigcode, mixtral, mpt, recurrent_gemma, stable_lm, yi};

macro_rules! clear_kv_cache {
    ($model:ty, $layers:ident, |$layer:ident| $clear:expr) => {
        impl $model {
            /// Forgets the tokens that the model has seen.
            pub fn clear_kv_cache(&mut self) {
                self.$layers.iter_mut().for_each(|$layer| $clear);
            }
        }
    };
}

clear_kv_cache!(bigcode::GPTBigCode, blocks, |block| block.attn.kv_cache = None);
clear_kv_cache!(mixtral::Model, layers, |layer| layer.self_attn.kv_cache = None);
clear_kv_cache!(mpt::Model, blocks, |block| block.attn.kv_cache = None);
clear_kv_cache!(stable_lm::Model, layers, |layer| layer.self_attn.kv_cache = None);
clear_kv_cache!(yi::Model, layers, |layer| layer.self_attn.kv_cache = None);

clear_kv_cache!(based::Model, layers, |layer| match &mut layer.mixer {
    based::SequenceMixer::Sliding(attention) => attention.kv_cache = None,
    // A prompt at offset 0 replaces their states.
    based::SequenceMixer::Based(_) | based::SequenceMixer::Linear(_) => {}
});

clear_kv_cache!(recurrent_gemma::Model, layers, |layer| match &mut layer.temporal_block {
    recurrent_gemma::TemporalBlock::Attention(attention) => attention.kv_cache = None,
    recurrent_gemma::TemporalBlock::Recurrent(block) =>
        (block.conv1d_state, block.rg_lru.recurrent_states) = (None, None),
});
