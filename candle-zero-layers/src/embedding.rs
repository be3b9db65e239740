//! A table whose rows are looked up.

use std::ops::Range;

use candle_core::{Device, Error, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Dropout, Lookup, Target};

use crate::factor::Factor;
use crate::tokens::dropped;
use crate::{Tokens, empty_like};

/// Gives each token its row of a `[rows, width]` table, which may be [in tiles](Self::in_tiles).
#[derive(Clone, Debug)]
pub struct Embedding {
    table: Param,
    padding_id: Option<u32>,
    scale: Factor,
}

impl Embedding {
    /// With this table.
    pub fn new(table: Param) -> Self {
        Self { table: table.into_table(), padding_id: None, scale: Factor::new(1.0) }
    }

    /// Loads a table. Unless it `is_shared` with a head or with other embeddings, it is a unit of its own.
    pub fn load(vb: &VarBuilder, shape: (usize, usize), stdev: f64, is_shared: bool) -> Result<Self> {
        let table = Param::load(vb, shape, "weight", Init::Randn { mean: 0.0, stdev })?;
        Ok(Self::new(if is_shared { table.in_root() } else { table.in_unit(&vb.prefix()) }))
    }

    /// Lets [`tile_rows`](candle_zero::ZeroConfig::tile_rows) cut the table.
    pub fn in_tiles(self) -> Self {
        Self { table: self.table.in_tiles(), ..self }
    }

    /// As in PyTorch, this row gets no gradient from being looked up.
    pub fn with_padding(self, padding_id: Option<u32>) -> Self {
        Self { padding_id, ..self }
    }

    /// The rows are multiplied by `scale`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale: Factor::new(scale), ..self }
    }

    /// For a [`Head`](crate::Head).
    pub fn table(&self) -> &Param {
        &self.table
    }

    /// The rows of the `tokens`, with any [noise](Tokens::with_noise) of theirs, and then dropped out.
    pub fn of_tokens(&self, tokens: &Tokens, dropout: Option<Dropout>) -> Result<Tensor> {
        self.add_rows(tokens.ids(), None, |rows| tokens.add_noise(rows), dropout)
    }

    /// The rows `ids`, added to any `sum` so far, and then dropped out.
    pub fn apply(&self, ids: &Lookup, sum: Option<&Tensor>, dropout: Option<Dropout>) -> Result<Tensor> {
        self.add_rows(ids, sum, |_| Ok(()), dropout)
    }

    fn add_rows(
        &self,
        ids: &Lookup,
        sum: Option<&Tensor>,
        add_constant: impl Fn(&Tensor) -> Result<()>,
        dropout: Option<Dropout>,
    ) -> Result<Tensor> {
        let (embedding, ids) = (self.clone(), ids.clone());
        candle_zero::apply_fn([&self.table], sum.as_slice(), |inputs, _| {
            let rows = self.scale.times(self.rows(&ids)?)?;
            add_constant(&rows)?;
            inputs.iter().try_for_each(|sum| kernels::add(sum, &rows))?;
            Ok((dropped(rows, &dropout)?, move |dy| {
                let dy = dropped(dy, &dropout)?;
                embedding.write_gradient(&embedding.scale.times(dy.clone())?, &ids).map(|()| vec![Some(dy)])
            }))
        })
    }

    fn rows(&self, ids: &Lookup) -> Result<Tensor> {
        if !self.table.is_tiled() {
            return kernels::embedding(&self.table.weight()?, ids);
        }
        let mut output: Option<Tensor> = None;
        self.table.for_tiles(|range, tile| {
            let weight = tile.weight()?;
            let (tokens, rows) = lookups(ids, &range, weight.device())?;
            let fresh = || empty_like(&weight, ids.len(), weight.dim(1)?);
            let target = Target { accumulate: output.is_some(), tensor: output.take().map_or_else(fresh, Ok)? };
            // A lookup's backward puts rows in their places.
            kernels::embedding_backward(&kernels::embedding(&weight, &rows)?, &tokens, None, &target)?;
            output = Some(target.tensor);
            Ok(())
        })?;
        output.ok_or_else(|| Error::Msg("an embedding has no rows".to_owned()))
    }

    fn write_gradient(&self, dy: &Tensor, ids: &Lookup) -> Result<()> {
        self.table.for_tiles(|range, tile| match tile.gradient()? {
            Some(target) if self.table.is_tiled() => {
                let (tokens, rows) = lookups(ids, &range, dy.device())?;
                let skip = self.padding_id.and_then(|id| within(&range, id));
                kernels::embedding_backward(&kernels::embedding(dy, &tokens)?, &rows, skip, &target)
            }
            Some(target) => kernels::embedding_backward(dy, ids, self.padding_id, &target),
            None => Ok(()),
        })
    }
}

pub(crate) fn within(tile: &Range<usize>, row: u32) -> Option<u32> {
    tile.contains(&(row as usize)).then(|| row - tile.start as u32)
}

/// The tokens whose rows are in the tile, and those rows.
fn lookups(ids: &Lookup, tile: &Range<usize>, device: &Device) -> Result<(Lookup, Lookup)> {
    let inside = (0..).zip(ids.rows()).filter_map(|(token, &row)| Some((token, within(tile, row)?)));
    let (tokens, rows): (Vec<u32>, Vec<u32>) = inside.unzip();
    Ok((Lookup::new(&tokens, device)?, Lookup::new(&rows, device)?))
}

/// Some `rows` of `x`, and the backward of that: from their gradient, that of `x`.
pub(crate) fn pick_rows(
    x: &Tensor,
    rows: &Lookup,
) -> Result<(Tensor, impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + use<>)> {
    let (tokens, picked, rows) = (x.dim(0)?, kernels::embedding(x, rows)?, rows.clone());
    Ok((picked, move |d_rows: &Tensor| {
        let all = Target { tensor: empty_like(d_rows, tokens, d_rows.dim(1)?)?, accumulate: false };
        kernels::embedding_backward(d_rows, &rows, None, &all).map(|()| all.tensor)
    }))
}
