//! Looking up the rows of a table.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use rayon::prelude::*;

use crate::{Target, check, cpu, empty, host};

/// The row that each token looks up, with the tokens also sorted by row, so that the backward pass sums each row's
/// gradient in a fixed order. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Lookup(Arc<Sorted>);

/// On a GPU, a run of more tokens is shared among many threads. All of a BERT's tokens may have the same type.
const LONG_RUN: usize = 256;

#[derive(Debug)]
struct Sorted {
    /// u32, on the device: each token's row; then the tokens, sorted by row; then where each row's run of that order
    /// starts, and where the last ends; then which runs are long.
    indices: Tensor,
    #[cfg(feature = "cuda")]
    runs: usize,
    rows: Vec<u32>,
    highest_row: Option<u32>,
}

impl Lookup {
    /// Sorts the tokens on the host and uploads them.
    pub fn new(rows: &[u32], device: &Device) -> Result<Self> {
        Self::uploaded(rows, |indices| crate::memory::upload(indices, device))
    }

    /// One for so many `tokens`, all of row 0, that has room to be [refilled](Self::refilled).
    pub fn with_room(tokens: usize, device: &Device) -> Result<Self> {
        let padded = |indices: &[u32]| [indices, &vec![0; 2 * tokens]].concat();
        Self::uploaded(&vec![0; tokens], |indices| crate::memory::upload(&padded(indices), device))
    }

    /// Other rows at the same place on the device, where a recorded step finds them. Clones of this one become void.
    pub fn refilled(self, rows: &[u32]) -> Result<Self> {
        Self::uploaded(rows, |indices| crate::overwrite(&self.0.indices, indices).map(|()| self.0.indices.clone()))
    }

    fn uploaded(rows: &[u32], upload: impl FnOnce(&[u32]) -> Result<Tensor>) -> Result<Self> {
        let Ok(tokens) = u32::try_from(rows.len()) else { bail!("Lookup::new: {} tokens are too many", rows.len()) };
        let mut order: Vec<u32> = (0..tokens).collect();
        order.sort_by_key(|&token| rows[token as usize]);
        let mut indices = [rows, &order, &[0]].concat();
        let (mut end, mut runs, mut long_runs) = (0, 0usize, Vec::new());
        for run in order.chunk_by(|&a, &b| rows[a as usize] == rows[b as usize]) {
            long_runs.extend((run.len() > LONG_RUN).then_some(runs as u32));
            (end, runs) = (end + run.len() as u32, runs + 1);
            indices.push(end);
        }
        indices.extend(long_runs);
        let highest_row = order.last().map(|&token| rows[token as usize]);
        Ok(Self(Arc::new(Sorted {
            indices: upload(&indices)?,
            #[cfg(feature = "cuda")]
            runs,
            rows: rows.to_vec(),
            highest_row,
        })))
    }

    /// Each token's row.
    pub fn rows(&self) -> &[u32] {
        &self.0.rows
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.0.rows.len()
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn check(&self, op: &str, table: &Tensor) -> Result<()> {
        let rows = table.dim(0)?;
        if let Some(row) = self.0.highest_row.filter(|&row| row as usize >= rows) {
            bail!("{op}: id {row} is past the end of the table, which has {rows} rows")
        }
        check::typed(op, "the lookup", &self.0.indices, &[DType::U32], table)
    }
}

/// Each token's row of `table`.
pub fn embedding(table: &Tensor, lookup: &Lookup) -> Result<Tensor> {
    const OP: &str = "embedding";
    let _span = crate::profile::op("embedding");
    check::compute_type(OP, table)?;
    let (_, width) = check::matrix(OP, "the table", table)?;
    lookup.check(OP, table)?;
    let y = empty((lookup.len(), width), table.dtype(), table.device())?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(table.device())? {
        let kernel = gpu.kernel("embedding", OP, [table]);
        return kernel.over(y.elem_count(), &[table, &lookup.0.indices, &y, &lookup.len(), &width]).map(|()| y);
    }
    let (table, rows) = (&*host::span::<f32>(table)?, &*host::span::<u32>(&lookup.0.indices)?);
    host::write(&y, |y| {
        cpu::for_rows(y, width, |token, y| y.copy_from_slice(cpu::row(table, width, rows[token] as usize)))
    })?;
    Ok(y)
}

/// The table's gradient, summed in f32 before it is rounded. Row `skip` gets none, as PyTorch's `padding_idx`.
pub fn embedding_backward(dy: &Tensor, lookup: &Lookup, skip: Option<u32>, table_grad: &Target) -> Result<()> {
    const OP: &str = "embedding_backward";
    let _span = crate::profile::op("embedding_backward");
    check::compute_type(OP, dy)?;
    let (table_rows, width) = check::matrix(OP, "table_grad", &table_grad.tensor)?;
    check::like(OP, "dy", dy, &[lookup.len(), width], dy)?;
    check::gradient(OP, "table_grad", &table_grad.tensor, &[table_rows, width], dy)?;
    check::apart(OP, "table_grad", &table_grad.tensor, [dy])?;
    lookup.check(OP, &table_grad.tensor)?;
    if !table_grad.accumulate {
        crate::fill(&table_grad.tensor, 0.0)?;
    }
    if dy.elem_count() == 0 {
        return Ok(());
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(dy.device())? {
        let (Sorted { indices, runs, .. }, out, tokens) = (&*lookup.0, &table_grad.tensor, lookup.len());
        let (skip, long_runs) = (skip.map_or(-1, i64::from), indices.elem_count() - (2 * tokens + runs + 1));
        let [of_short, of_long] =
            [OP, "embedding_backward_of_long"].map(|stem| gpu.kernel("embedding", stem, [dy, out]));
        of_short.over(runs * width, &[dy, indices, &skip, out, &tokens, runs, &width, &LONG_RUN])?;
        let grid = crate::cuda::Grid { blocks: [long_runs, width.div_ceil(32), 1], threads: 32 * 32, shared_bytes: 0 };
        return of_long.launch(grid, &[dy, indices, &skip, out, &tokens, runs, &width]);
    }
    let (dy, indices) = (&*host::span::<f32>(dy)?, &*host::span::<u32>(&lookup.0.indices)?);
    let (rows, order) = indices[..2 * lookup.len()].split_at(lookup.len());
    let row_of = |token: &u32| rows[*token as usize] as usize;
    // The tasks part the table's rows, but their number follows the tokens, which are the work.
    let task_rows = table_rows.div_ceil(dy.len().div_ceil(cpu::TASK));
    host::write(&table_grad.tensor, |table: &mut [f32]| {
        table.par_chunks_mut(task_rows * width).enumerate().for_each(|(task, table)| {
            let bound = |task| order.partition_point(|token| row_of(token) < task * task_rows);
            let mut sums = vec![0.0; width];
            for run in order[bound(task)..bound(task + 1)].chunk_by(|a, b| row_of(a) == row_of(b)) {
                let row = row_of(&run[0]);
                if skip != Some(row as u32) {
                    sums.fill(0.0);
                    run.iter().for_each(|&token| add(&mut sums, cpu::row(dy, width, token as usize)));
                    add(&mut table[(row - task * task_rows) * width..], &sums);
                }
            }
        })
    })
}

fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// [`embedding`].
pub fn twin(table: &Tensor, rows: &[u32]) -> Result<Tensor> {
    table.index_select(&Tensor::new(rows, table.device())?, 0)
}
