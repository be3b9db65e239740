//! Resizing with a gradient, as PyTorch's `interpolate` does it without `align_corners`.

use candle::{Result, Tensor};

/// For `[batch, channels, height, width]`. They are methods so that an edit need only change a method's name.
pub(crate) trait Resize {
    fn nearest(&self, height: usize, width: usize) -> Result<Tensor>;
    fn bilinear(&self, height: usize, width: usize) -> Result<Tensor>;
}

impl Resize for Tensor {
    fn nearest(&self, height: usize, width: usize) -> Result<Tensor> {
        candle_nn::ops::upsample_nearest2d(self, height, width)
    }

    fn bilinear(&self, height: usize, width: usize) -> Result<Tensor> {
        let linear = |distance: f64| (1.0 - distance).max(0.0);
        along(&along(self, 2, height, linear)?, 3, width, linear)
    }
}

/// The positions for `rows` by `columns` patches, from a `[1, 1 + patches, width]` table for a class token and a
/// square of them.
pub(crate) fn bicubic_positions(table: &Tensor, rows: usize, columns: usize) -> Result<Tensor> {
    let patches = table.dim(1)? - 1;
    let side = patches.isqrt();
    if (rows, columns) == (side, side) {
        return Ok(table.clone());
    }
    let grid = table.narrow(1, 1, patches)?.reshape((1, side, side, ()))?;
    let grid = along(&along(&grid, 1, rows, cubic)?, 2, columns, cubic)?;
    Tensor::cat(&[table.narrow(1, 0, 1)?, grid.flatten(1, 2)?], 1)
}

/// Keys' kernel, with PyTorch's slope at a distance of 1.
fn cubic(distance: f64) -> f64 {
    const SLOPE: f64 = -0.75;
    match distance <= 1.0 {
        true => ((SLOPE + 2.0) * distance - (SLOPE + 3.0)) * distance * distance + 1.0,
        false => SLOPE * (distance - 1.0) * (distance - 2.0).powi(2),
    }
}

/// Gives `axis` the length `to`. `share` says what a neighbour adds at a distance of up to 2; the edges repeat.
fn along(xs: &Tensor, axis: usize, to: usize, share: impl Fn(f64) -> f64) -> Result<Tensor> {
    let from = xs.dim(axis)?;
    let mut shares = vec![0f32; from * to];
    for at in 0..to {
        let centre = (at as f64 + 0.5) * from as f64 / to as f64 - 0.5;
        for neighbour in [-1.0, 0.0, 1.0, 2.0].map(|offset| centre.floor() + offset) {
            shares[(neighbour.max(0.0) as usize).min(from - 1) * to + at] += share((centre - neighbour).abs()) as f32;
        }
    }
    let shares = Tensor::from_vec(shares, (from, to), xs.device())?.to_dtype(xs.dtype())?;
    let (last, turned) = (xs.rank() - 1, xs.transpose(axis, xs.rank() - 1)?);
    let dims = [&turned.dims()[..last], &[to]].concat();
    turned.reshape(((), from))?.matmul(&shares)?.reshape(dims)?.transpose(axis, last)
}
