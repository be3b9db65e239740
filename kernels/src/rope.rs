//! Rotary position embedding.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::{check, cpu, empty, host};

/// The cosines and sines of one batch's tokens, which all layers share. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// f32 `[tokens, 2 * pairs]`: each token's cosines, then its sines.
    table: Tensor,
}

impl Rotation {
    /// Pair `i` of each head of token `t` turns by `positions[t] * inv_freq[i]`. The angle is an f32 product, as in
    /// transformers, whatever the compute type: bf16 cannot tell position 256 from 257.
    pub fn new(positions: &[u32], inv_freq: &[f32], device: &Device) -> Result<Self> {
        let pairs = inv_freq.len();
        if pairs == 0 {
            bail!("Rotation::new: inv_freq is empty, but a head has at least one pair to turn")
        }
        let table = empty((positions.len(), 2 * pairs), DType::F32, device)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(device)? {
            return cuda::tabulate(&gpu, positions, inv_freq, &table).map(|()| Self { table });
        }
        host::write(&table, |table| {
            cpu::for_rows(table, 2 * pairs, |token, row: &mut [f32]| {
                for (pair, frequency) in inv_freq.iter().enumerate() {
                    (row[pairs + pair], row[pair]) = (positions[token] as f32 * frequency).sin_cos();
                }
            })
        })?;
        Ok(Self { table })
    }
}

/// Turns a row view `[tokens, heads * head_dim]` in place. Element `i` of a head pairs with `i + head_dim / 2`.
pub fn rope(x: &Tensor, rotation: &Rotation) -> Result<()> {
    let _span = crate::profile::op("rope");
    turn("rope", x, rotation, 1.0)
}

/// The gradient of [`rope`], in place: the opposite turn.
pub fn rope_backward(dx: &Tensor, rotation: &Rotation) -> Result<()> {
    let _span = crate::profile::op("rope_backward");
    turn("rope_backward", dx, rotation, -1.0)
}

fn turn(op: &str, x: &Tensor, Rotation { table }: &Rotation, sign: f32) -> Result<()> {
    check::compute_type(op, x)?;
    check::typed(op, "the rotation", table, &[DType::F32], x)?;
    let rows = check::rows(op, "x", x)?;
    let (tokens, head_dim) = table.dims2()?;
    if rows.count != tokens || !rows.width.is_multiple_of(head_dim) {
        bail!("{op}: the rotation is for {tokens} tokens and heads of {head_dim}, but x has shape {:?}", x.dims())
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        return cuda::turn(&gpu, x, rows, table, sign);
    }
    let table = &*host::span::<f32>(table)?;
    host::write_span(x, |x| {
        cpu::for_rows(
            x,
            rows.stride,
            #[inline(always)]
            move |token, row: &mut [f32]| {
                let (cos, sin) = cpu::row(table, head_dim, token).split_at(head_dim / 2);
                for head in row[..rows.width].chunks_mut(head_dim) {
                    let (first, second) = head.split_at_mut(head_dim / 2);
                    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                        (*a, *b) = (*a * cos - *b * (sign * sin), *b * cos + *a * (sign * sin));
                    }
                }
            },
        )
    })
}

/// [`rope`], as a new tensor.
pub fn twin(x: &Tensor, positions: &[u32], inv_freq: &[f32]) -> Result<Tensor> {
    let ((tokens, width), pairs) = (x.dims2()?, inv_freq.len());
    let positions = Tensor::from_slice(positions, (tokens, 1, 1), x.device())?.to_dtype(DType::F32)?;
    let angles = positions.broadcast_mul(&Tensor::new(inv_freq, x.device())?)?;
    let (cos, sin) = (angles.cos()?.to_dtype(x.dtype())?, angles.sin()?.to_dtype(x.dtype())?);
    let heads = x.reshape((tokens, width / (2 * pairs), 2 * pairs))?;
    let (a, b) = (heads.narrow(2, 0, pairs)?, heads.narrow(2, pairs, pairs)?);
    let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
    let second = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
    Tensor::cat(&[first, second], 2)?.reshape((tokens, width))
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::cuda::{Gpu, Grid, Module, address, kernel, module};

    static KERNELS: Module = module!("rope");

    pub fn tabulate(gpu: &Gpu, positions: &[u32], inv_freq: &[f32], table: &Tensor) -> Result<()> {
        let (tokens, pairs) = (positions.len(), inv_freq.len());
        let (positions, inv_freq) =
            (crate::memory::upload(positions, table.device())?, crate::memory::upload(inv_freq, table.device())?);
        gpu.launch(
            &KERNELS,
            "rope_table",
            Grid::of_packs(tokens * pairs),
            &[&address(&positions)?, &address(&inv_freq)?, &address(table)?, &tokens, &pairs],
        )
    }

    pub fn turn(gpu: &Gpu, x: &Tensor, rows: check::Rows, table: &Tensor, sign: f32) -> Result<()> {
        gpu.launch(
            &KERNELS,
            &kernel("rope", [x]),
            Grid::of_packs(x.elem_count() / 2),
            &[&address(x)?, &address(table)?, &sign, &rows.count, &rows.width, &rows.stride, &(table.dim(1)? / 2)],
        )
    }
}
