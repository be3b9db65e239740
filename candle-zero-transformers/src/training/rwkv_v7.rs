//! The tables of RWKV-7a and 7b, whose rows are sums of a stored row and a projection of the token's embedding.

use candle::{bail, Result, Tensor};
use candle_nn::{Embedding, LayerNorm, Linear, VarBuilder};

use crate::models::rwkv_v7::{Model, ModelVersion};

/// The projected part of a table. Outside an engine there is none, since upstream adds it in as it loads.
#[derive(Clone, Debug, Default)]
pub(crate) struct Addend(Option<(Embedding, LayerNorm, Linear)>);

impl Addend {
    /// Completes `rows`, which are the stored ones for `tokens`.
    pub fn add_to(&self, rows: Tensor, tokens: &[u32]) -> Result<Tensor> {
        let Some((embedding, norm, projection)) = &self.0 else { return Ok(rows) };
        Tensor::new(tokens, rows.device())?.apply(embedding)?.apply(norm)?.apply(projection)? + rows
    }
}

impl Model {
    /// `vb` is at the list of blocks.
    pub(crate) fn load_addends(&mut self, vb: &VarBuilder) -> Result<()> {
        if self.version == ModelVersion::V7 {
            return Ok(());
        }
        let Some((weight, bias)) = self.blocks.first().and_then(|it| it.ln0_weight.clone().zip(it.ln0_bias.clone()))
        else {
            bail!("RWKV-7a and 7b need at least one block")
        };
        let norm = LayerNorm::new(weight, bias, 1e-5);
        // Every block reads these, and the first reads the norm's tensors directly: asking keeps them gathered.
        let (width, _) = (self.embeddings.embeddings().dim(1)?, norm.weight());
        for (at, block) in self.blocks.iter_mut().enumerate() {
            let load = |table: &Tensor, name: &str| {
                let projection = candle_nn::linear_no_bias(width, table.dim(1)?, vb.pp(at).pp(name))?;
                Result::Ok(Addend(Some((self.embeddings.clone(), norm.clone(), projection))))
            };
            if let Some(deep) = &mut block.ffn.deep_embed {
                deep.addend = load(&deep.s_emb, "ffn.s_emb_x")?;
            }
            if let Some(attention) = &mut block.dea {
                attention.k_addend = load(&attention.k_emb, "qkv.k_emb_x")?;
                attention.v_addend = load(&attention.v_emb, "qkv.v_emb_x")?;
            }
        }
        Ok(())
    }
}
