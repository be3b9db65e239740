//! Moves rows between the order of the tokens and that of the experts.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::Router;
use crate::{check, cpu, empty, host};

const OP: &str = "dispatch";

/// On a GPU, each expert's rows are padded with zeros to a multiple of this. `cuda/grouped.cuh` has the same number.
pub(super) const TILE: usize = 128;

/// A row for each *pair* of a token and one of its experts, sorted by expert and then by token. No pair is dropped.
#[derive(Clone, Debug)]
pub struct Dispatch {
    pub(crate) tokens: usize,
    /// The pairs of a token.
    pub(crate) each: usize,
    pub(crate) rows: usize,
    pub(crate) experts: usize,
    pub(crate) is_for_products: bool,
    // All u32, on the device.
    counts: Tensor,
    /// Each expert's first row, then the end of the last one's.
    pub(crate) starts: Tensor,
    pub(crate) row_of_pair: Tensor,
    pub(crate) pair_of_row: Tensor,
    #[cfg(feature = "cuda")]
    pub(crate) tile_experts: Tensor,
}

impl Dispatch {
    /// For tokens that each have one expert, which the host knows.
    pub fn of_experts(of_tokens: &[u32], experts: usize, device: &Device) -> Result<Self> {
        if !(1..=Router::MAX_EXPERTS).contains(&experts) || of_tokens.iter().any(|&own| own as usize >= experts) {
            bail!("{OP}: a token's expert is not one of {experts}")
        }
        // CUDA has no empty allocations.
        let chosen = crate::memory::upload(&[of_tokens, &[0]].concat(), device)?;
        Self::new(&chosen.unsqueeze(1)?.narrow(0, 0, of_tokens.len())?, experts, true)
    }

    pub(super) fn new(chosen: &Tensor, experts: usize, is_for_products: bool) -> Result<Self> {
        let _span = crate::profile::op(OP);
        let ((tokens, each), pairs, device) = (chosen.dims2()?, chosen.elem_count(), chosen.device());
        if pairs > 1 << 30 {
            bail!("{OP}: {tokens} tokens with {each} experts each are too many for one batch")
        }
        let tile = if is_for_products && device.is_cuda() { TILE } else { 1 };
        let rows = ((pairs + pairs.min(experts) * (tile - 1)) / tile).max(usize::from(tile > 1)) * tile;
        let new = |len: usize| empty(len.max(1), DType::U32, device);
        let own = Self {
            tokens,
            each,
            rows,
            experts,
            is_for_products,
            counts: new(experts)?,
            starts: new(experts + 1)?,
            row_of_pair: new(pairs)?,
            pair_of_row: new(rows)?,
            #[cfg(feature = "cuda")]
            tile_experts: new(rows / tile)?,
        };
        let Self { counts, starts, row_of_pair, pair_of_row, .. } = &own;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(device)? {
            let (grid, of_warps) = (crate::cuda::Grid::new(experts, 1024), &new(32 * experts)?);
            let ([pairs, rows, tile], tiles) = (&[pairs, rows, tile].map(|count| count as u32), &own.tile_experts);
            gpu.kernel(OP, "count_pairs", []).launch(grid, &[chosen, of_warps, counts, pairs])?;
            let place = gpu.kernel(OP, "place_pairs", []);
            place.launch(
                grid,
                &[chosen, of_warps, counts, starts, tiles, row_of_pair, pair_of_row, pairs, rows, tile],
            )?;
            return Ok(own);
        }
        let (chosen, mut order) = (host::span::<u32>(chosen)?, Vec::from_iter(0..pairs as u32));
        order.sort_by_key(|&pair| chosen[pair as usize]);
        let start = |expert: u32| order.partition_point(|&pair| chosen[pair as usize] < expert) as u32;
        host::write(starts, |all| (0..).zip(all).for_each(|(expert, own)| *own = start(expert)))?;
        host::write(counts, |all| (0..).zip(all).for_each(|(expert, own)| *own = start(expert + 1) - start(expert)))?;
        host::write(row_of_pair, |all: &mut [u32]| {
            (0..).zip(&order).for_each(|(row, &pair)| all[pair as usize] = row)
        })?;
        host::write(pair_of_row, |all| all[..pairs].copy_from_slice(&order))?;
        Ok(own)
    }

    /// The rows of a matrix in the experts' order, with any padding.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// An upper bound of [`rows`](Self::rows), for the planner.
    pub fn most_rows(pairs: u64, experts: u64, on_gpu: bool) -> u64 {
        pairs + u64::from(on_gpu) * pairs.min(experts) * TILE as u64
    }

    /// u32 `[experts]`: the tokens of each.
    pub fn counts(&self) -> &Tensor {
        &self.counts
    }

    pub(crate) fn check(&self, name: &str, matrix: &Tensor, rows: usize) -> Result<usize> {
        check::compute_type(OP, matrix)?;
        check::typed(OP, "the order", &self.starts, &[DType::U32], matrix)?;
        check::like(OP, name, matrix, &[rows, matrix.dim(1)?], matrix).and_then(|()| matrix.dim(1))
    }

    fn check_weights(&self, weights: &Tensor) -> Result<()> {
        check::flat(OP, "the weights", weights, self.tokens * self.each, &self.starts)?;
        check::typed(OP, "the weights", weights, &[DType::F32], &self.starts)
    }

    /// Gives each pair its token's row of `x`. Its gradient is [`combine`](Self::combine) without weights.
    pub fn spread(&self, x: &Tensor) -> Result<Tensor> {
        self.spread_weighted(x, None)
    }

    /// The gradients of the `rows` and the `weights` that [`combine`](Self::combine) took.
    pub fn combine_backward(&self, dy: &Tensor, rows: &Tensor, weights: &Tensor) -> Result<(Tensor, Tensor)> {
        let dots = self.new_dots(dy, rows, weights)?;
        Ok((self.spread_weighted(dy, Some([weights, rows, &dots]))?, dots))
    }

    /// Checks the operands of that, and makes room for the weights' gradient.
    pub(crate) fn new_dots(&self, dy: &Tensor, rows: &Tensor, weights: &Tensor) -> Result<Tensor> {
        check::like(OP, "the rows", rows, &[self.rows, dy.dim(1)?], dy)?;
        self.check_weights(weights)?;
        empty((self.tokens, self.each), DType::F32, dy.device())
    }

    fn spread_weighted(&self, x: &Tensor, weighting: Option<[&Tensor; 3]>) -> Result<Tensor> {
        let _span = crate::profile::op("spread");
        let (width, Self { each, rows, row_of_pair, pair_of_row, .. }) = (self.check("x", x, self.tokens)?, self);
        let out = empty((*rows, width), x.dtype(), x.device())?;
        let [weights, others, dots] = [0, 1, 2].map(|which| weighting.map(|all| all[which]));
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
            let (grid, pairs) = (crate::cuda::Grid::new(rows.div_ceil(8), 8 * 32), self.tokens * each);
            let kernel = gpu.kernel(OP, "spread", [x]);
            kernel.launch(
                grid,
                &[x, row_of_pair, pair_of_row, &weights, &others, &dots, &out, &pairs, each, rows, &width],
            )?;
            return Ok(out);
        }
        let (x, pair_of_row) = (&*host::span::<f32>(x)?, &*host::span::<u32>(pair_of_row)?);
        let weights = weights.map(|weights| host::read(weights, <[f32]>::to_vec)).transpose()?;
        host::write(&out, |out| {
            cpu::for_rows(out, width, |row, out: &mut [f32]| {
                let pair = pair_of_row[row] as usize;
                let weight = weights.as_ref().map_or(1.0, |weights| weights[pair]);
                out.iter_mut().zip(cpu::row(x, width, pair / each)).for_each(|(out, x)| *out = x * weight);
            })
        })?;
        let Some((others, dots)) = others.zip(dots) else { return Ok(out) };
        let (others, row_of_pair) = (&*host::span::<f32>(others)?, &*host::span::<u32>(row_of_pair)?);
        let dot = |pair: usize| {
            cpu::dot(cpu::row(x, width, pair / each), cpu::row(others, width, row_of_pair[pair] as usize))
        };
        host::write(dots, |dots| cpu::for_rows(dots, 1, |pair, out| out[0] = dot(pair))).map(|()| out)
    }

    /// For each token, any `residual` plus its pairs' `rows`, each times its f32 weight if there are any.
    pub fn combine(&self, rows: &Tensor, weights: Option<&Tensor>, residual: Option<&Tensor>) -> Result<Tensor> {
        let _span = crate::profile::op("combine");
        let (width, Self { tokens, each, row_of_pair, .. }) = (self.check("the rows", rows, self.rows)?, self);
        weights.map_or(Ok(()), |weights| self.check_weights(weights))?;
        residual.map_or(Ok(()), |residual| check::like(OP, "the residual", residual, &[*tokens, width], rows))?;
        let out = empty((*tokens, width), rows.dtype(), rows.device())?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(rows.device())? {
            let kernel = gpu.kernel(OP, "combine", [rows]);
            kernel.over(tokens * width, &[rows, row_of_pair, &weights, &residual, &out, tokens, each, &width])?;
            return Ok(out);
        }
        residual.map_or_else(|| crate::fill(&out, 0.0), |residual| crate::copy(residual, &out))?;
        let (rows, row_of_pair) = (&*host::span::<f32>(rows)?, &*host::span::<u32>(row_of_pair)?);
        let weights = weights.map(|weights| host::read(weights, <[f32]>::to_vec)).transpose()?;
        host::write(&out, |out| {
            cpu::for_rows(out, width, |token, out: &mut [f32]| {
                for (pair, &row) in row_of_pair.iter().enumerate().skip(token * each).take(*each) {
                    let weight = weights.as_ref().map_or(1.0, |weights| weights[pair]);
                    out.iter_mut()
                        .zip(cpu::row(rows, width, row as usize))
                        .for_each(|(sum, term)| *sum += term * weight);
                }
            })
        })?;
        Ok(out)
    }
}
