//! The embedding layer.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::Param;
use candle_zero_layers::{self as layers, Lookup};

use crate::graph::exposed;

/// Looks rows of a table up by their numbers.
#[derive(Clone, Debug)]
pub struct Embedding {
    plain: candle_nn::Embedding,
    sharded: Option<layers::Embedding>,
    padding_index: Option<u32>,
}

impl From<candle_nn::Embedding> for Embedding {
    fn from(plain: candle_nn::Embedding) -> Self {
        Self { sharded: Param::claim(plain.embeddings()).map(layers::Embedding::new), plain, padding_index: None }
    }
}

impl Embedding {
    /// A layer with a table of shape `[rows, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        candle_nn::Embedding::new(embeddings, hidden_size).into()
    }

    /// The table. Asking for it while an engine loads ties it: it then stays gathered.
    pub fn embeddings(&self) -> &Tensor {
        exposed(self.plain.embeddings(), self.sharded.as_ref().map(layers::Embedding::table))
    }

    /// The width of a row.
    pub fn hidden_size(&self) -> usize {
        self.plain.hidden_size()
    }

    /// The layer that does its work in an engine.
    #[doc(hidden)]
    pub fn in_engine(&self) -> Option<layers::Embedding> {
        Some(self.sharded.clone()?.with_padding(self.padding_index))
    }

    /// Names a row that gets no gradient from being looked up, as PyTorch's `padding_idx` does.
    pub fn set_padding_index(&mut self, row: Option<u32>) {
        self.padding_index = row;
    }
}

impl Module for Embedding {
    fn forward(&self, indexes: &Tensor) -> Result<Tensor> {
        let Some(sharded) = self.in_engine() else {
            let values = self.plain.forward(&indexes.contiguous()?)?;
            let Some(row) = self.padding_index.filter(|_| values.track_op()) else { return Ok(values) };
            let is_padding = indexes.eq(row)?.unsqueeze(indexes.rank())?.broadcast_as(values.shape())?;
            return is_padding.where_cond(&values.detach(), &values);
        };
        let numbers = indexes.flatten_all()?.to_dtype(DType::U32)?.to_vec1()?;
        let dims = [indexes.dims(), &[self.hidden_size()]].concat();
        let lookup = Lookup::new(&numbers, self.plain.embeddings().device())?;
        sharded.apply(&lookup, None, None)?.reshape(dims)
    }
}

/// Loads a table of `in_size` rows.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    candle_nn::embedding(in_size, out_size, vb).map(Embedding::from)
}
