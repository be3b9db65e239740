//! Products on the CPU.
#![allow(unsafe_code)]

use candle_core::{Result, Tensor};

use super::{Addend, Operand, Product};
use crate::host;

pub(super) fn multiply(product: Product, a: &Tensor, b: &Tensor, addend: Option<Addend>, out: &Tensor) -> Result<()> {
    let strides =
        |Operand { rows, transposed }| if transposed { (1, rows.stride as isize) } else { (rows.stride as isize, 1) };
    let ((a_row, a_column), (b_row, b_column)) = (strides(product.a), strides(product.b));
    let (m, n, k) = (product.out.count, product.out.width, a.dim(1)?);
    let (a, b) = (host::span::<f32>(a)?, host::span::<f32>(b)?);
    if let Some(Addend::Residual(residual)) = addend {
        crate::store(residual, None, &crate::Target { tensor: out.clone(), accumulate: false })?;
    }
    let parallelism = if m * n * k < 1 << 20 { gemm::Parallelism::None } else { gemm::Parallelism::Rayon(0) };
    host::write_span(out, |out: &mut [f32]| {
        let (out, out_row, read) = (out.as_mut_ptr(), product.out.stride as isize, addend.is_some());
        // SAFETY: each slice spans the view that its dimensions and strides describe, and `out` is borrowed uniquely.
        unsafe {
            gemm::gemm(
                m,
                n,
                k,
                out,
                1,
                out_row,
                read,
                a.as_ptr(),
                a_column,
                a_row,
                b.as_ptr(),
                b_column,
                b_row,
                1.0,
                1.0,
                false,
                false,
                false,
                parallelism,
            )
        }
    })
}
