//! The three products of a linear layer, or of one for each expert, and their twins on the CPU.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};
use rayon::prelude::*;

use super::code::rescaled;
use super::rows::{count_rows, decoded, scale_of};
use super::{BLOCK, Records, code, compute_type, dequantize, quantize};
use crate::{Dispatch, Target, check, cpu, empty, host, matmul_into};

pub(super) const OP: &str = "fp8::multiply";

/// One matrix, or one for each expert.
#[derive(Clone, Debug)]
pub struct Matrices {
    /// Where they follow each other.
    pub records: Records,
    /// Their number, and the rows and columns of each.
    pub shape: (usize, usize, usize),
}

impl Matrices {
    /// `out (+)= x · matrix + addend`, or with the matrix `transposed`. `x` is quantized unless it is in FP8 already.
    ///
    /// Without an `order` the addend is as large as `out`. With one, each row takes its expert's matrix and its expert's
    /// row of the addend.
    pub fn multiply(
        &self,
        x: &Tensor,
        transposed: bool,
        order: Option<&Dispatch>,
        addend: Option<&Tensor>,
        out: &Target,
    ) -> Result<()> {
        let (x, (groups, rows, columns)) = (&quantize(x)?, self.shape);
        let (inputs, outputs) = if transposed { (columns, rows) } else { (rows, columns) };
        let tokens = count_rows(OP, x, inputs)?;
        self.records.check(groups * rows * columns, x)?;
        check_operands(x, order, groups, &out.tensor)?;
        check::shape(OP, "out", &out.tensor, &[tokens, outputs])?;
        if let Some(addend) = addend {
            check::typed(OP, "the addend", addend, &[compute_type(x.device())], x)?;
            check::like(OP, "the addend", addend, &[order.map_or(tokens, |_| groups), outputs], addend)?;
        }
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
            return super::product_cuda::multiply(&gpu, self, x, transposed, order, addend, out);
        }
        let (x, all) = (dequantize(x, inputs)?, self.in_tiles()?);
        let all = if transposed { all.transpose(1, 2)? } else { all };
        match order {
            Some(order) => order.multiply(&x, &all, addend, out),
            None => {
                matmul_into(&x, &all.squeeze(0)?, out)?;
                addend.map_or(Ok(()), |addend| Target { accumulate: true, ..out.clone() }.store_rows(addend))
            }
        }
    }

    /// The values once each tile has the largest of its blocks' scales.
    fn in_tiles(&self) -> Result<Tensor> {
        let ((_, rows, columns), records) = (self.shape, &self.records);
        let (values, bytes) = (empty(self.shape, DType::F32, &Device::Cpu)?, &*host::span::<u8>(&records.bytes)?);
        let fill_band = |start: usize, band: &mut [f32]| {
            for column in (0..columns).step_by(BLOCK) {
                let places = (column..band.len()).step_by(columns);
                let elements = |place: usize| start + place..start + place + BLOCK.min(columns - column);
                let mut scale = f32::MIN_POSITIVE;
                for place in places.clone() {
                    records.for_runs(bytes, elements(place), |_, _, own| scale = scale.max(own));
                }
                cpu::vectorised(
                    #[inline(always)]
                    || {
                        for place in places {
                            records.for_runs(
                                bytes,
                                elements(place),
                                #[inline(always)]
                                |offset, codes, own| {
                                    for (value, &code) in band[place + offset..].iter_mut().zip(codes) {
                                        *value = rescaled(code::decode(code), own / scale) * scale;
                                    }
                                },
                            );
                        }
                    },
                );
            }
        };
        host::write(&values, |values: &mut [f32]| {
            values.par_chunks_mut(rows * columns).enumerate().for_each(|(matrix, values)| {
                let bands = values.par_chunks_mut(BLOCK * columns).enumerate();
                bands.for_each(|(band, values)| fill_band((matrix * rows + band * BLOCK) * columns, values))
            })
        })?;
        Ok(values)
    }
}

fn check_operands(x: &Tensor, order: Option<&Dispatch>, groups: usize, out: &Tensor) -> Result<()> {
    check::typed(OP, "out", out, &[compute_type(x.device()), DType::F32], x)?;
    order.map_or(Ok(()), |order| check::typed(OP, "the order", &order.starts, &[DType::U32], x))?;
    let fits = |order: &Dispatch| order.is_for_products && [order.rows, order.experts] == [x.dims()[0], groups];
    if !order.map_or(groups == 1, fits) || out.dims().last() == Some(&0) {
        bail!("{OP}: {groups} matrices and the rows {x:?} do not fit their order, or have no columns")
    }
    Ok(())
}

/// `out[expert] (+)= aᵀ · b` over that expert's rows, or without an `order` over all. `out` is contiguous, and has three
/// axes. With `b_by_token`, `b` has yet to be [spread](Dispatch::spread).
///
/// A row's scale cannot be applied after a sum over rows. So both scales go into `b`'s codes, and each 128 rows of those
/// share the largest product.
pub fn sum_products(a: &Tensor, b: &Tensor, order: Option<&Dispatch>, b_by_token: bool, out: &Target) -> Result<()> {
    let (a, b, (groups, height, width)) = (&quantize(a)?, &quantize(b)?, out.tensor.dims3()?);
    let (rows, spread) = (count_rows(OP, a, height)?, order.filter(|_| b_by_token));
    check::shape(OP, "b", b, &[spread.map_or(rows, |order| order.tokens), super::row_bytes(width)])?;
    check::typed(OP, "b", b, &[DType::U8], a)?;
    count_rows(OP, b, width)?;
    check::contiguous(OP, "out", &out.tensor)?;
    check_operands(a, order, groups, &out.tensor)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(a.device())? {
        return super::product_cuda::sum_products(&gpu, a, b, order, spread, out);
    }
    let tokens = |order: &Dispatch| {
        let pairs = order.pair_of_row.to_vec1::<u32>()?.into_iter().take(rows);
        b.index_select(&Tensor::from_iter(pairs.map(|pair| pair / order.each as u32), &Device::Cpu)?, 0)
    };
    let b = &spread.map_or(Ok(b.clone()), tokens)?;
    let starts = order.map_or(Ok(vec![0, rows as u32]), |order| order.starts.to_vec1::<u32>())?;
    let scales = |x: &Tensor| host::read(x, |all| Vec::from_iter(all.chunks(x.dims()[1]).map(scale_of)));
    let (of_a, of_b) = (scales(a)?, scales(b)?);
    let mut shared = vec![f32::MIN_POSITIVE; rows];
    for Range { start, end } in starts.windows(2).map(|ends| ends[0] as usize..ends[1] as usize) {
        for (first, block) in (start..).step_by(BLOCK).zip(shared[start..end].chunks_mut(BLOCK)) {
            let largest = (first..first + block.len()).map(|row| of_a[row] * of_b[row]).fold(block[0], f32::max);
            block.fill(code::next_power_of_two(largest));
        }
    }
    let ratios = Vec::from_iter((0..rows).map(|row| half::f16::from_f32(of_a[row] * of_b[row] / shared[row]).to_f32()));
    let b = decoded(
        b,
        width,
        #[inline(always)]
        |row, _, code| rescaled(code, ratios[row]) * shared[row],
    )?;
    let a = decoded(a, height, |_, _, code| code)?;
    match order {
        Some(order) => order.sum_products(&a, &b, out),
        None => matmul_into(&a.t()?, &b, &Target { tensor: out.tensor.squeeze(0)?, ..*out }),
    }
}
