//! The embedding layer.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Block, Needs, Param};
use candle_zero_kernels::{self as kernels, Lookup};

use crate::graph::{apply_one, exposed, only_gradient, rows};

/// Looks rows of a table up by their numbers.
#[derive(Clone, Debug)]
pub struct Embedding {
    plain: candle_nn::Embedding,
    param: Option<Param>,
    padding_index: Option<u32>,
}

impl From<candle_nn::Embedding> for Embedding {
    fn from(plain: candle_nn::Embedding) -> Self {
        Self { param: Param::claim(plain.embeddings()), plain, padding_index: None }
    }
}

impl Embedding {
    /// A layer with a table of shape `[rows, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        candle_nn::Embedding::new(embeddings, hidden_size).into()
    }

    /// The table. Asking for it while an engine loads ties it: it then stays gathered.
    pub fn embeddings(&self) -> &Tensor {
        exposed(self.plain.embeddings(), self.param.as_ref())
    }

    /// The width of a row.
    pub fn hidden_size(&self) -> usize {
        self.plain.hidden_size()
    }

    /// Names a row that gets no gradient from being looked up, as PyTorch's `padding_idx` does.
    pub fn set_padding_index(&mut self, row: Option<u32>) {
        self.padding_index = row;
    }
}

impl Module for Embedding {
    fn forward(&self, indexes: &Tensor) -> Result<Tensor> {
        let Some(table) = self.param.clone() else {
            let values = self.plain.forward(&indexes.contiguous()?)?;
            let Some(row) = self.padding_index.filter(|_| values.track_op()) else { return Ok(values) };
            let is_padding = indexes.eq(row)?.unsqueeze(indexes.rank())?.broadcast_as(values.shape())?;
            return is_padding.where_cond(&values.detach(), &values);
        };
        let numbers = indexes.flatten_all()?.to_dtype(DType::U32)?.to_vec1()?;
        let dims = [indexes.dims(), &[self.hidden_size()]].concat();
        let lookup = Lookup::new(&numbers, self.plain.embeddings().device())?;
        apply_one(Rows { table, lookup, dims, skip: self.padding_index }, &[])
    }
}

struct Rows {
    table: Param,
    lookup: Lookup,
    dims: Vec<usize>,
    skip: Option<u32>,
}

impl Block for Rows {
    type Saved = ();

    fn params(&self) -> Vec<&Param> {
        vec![&self.table]
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, _: &[Tensor], _: &Needs) -> Result<(Vec<Tensor>, ())> {
        Ok((vec![kernels::embedding(&self.table.weight()?, &self.lookup)?.reshape(&*self.dims)?], ()))
    }

    fn backward(&self, (): (), output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        if let Some(target) = self.table.gradient()? {
            kernels::embedding_backward(&rows(&only_gradient(output_grads)?)?, &self.lookup, self.skip, &target)?;
        }
        Ok(Vec::new())
    }
}

/// Loads a table of `in_size` rows.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    candle_nn::embedding(in_size, out_size, vb).map(Embedding::from)
}
